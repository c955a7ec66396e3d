"""Run a command, sync its output, and print its time and memory as a last line of JSON.

This is a separate process because a child's `ru_maxrss` starts at the size of its parent.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress

KILOBYTE = 1024
POLL_INTERVAL_SECONDS = 0.02


def sample_allocations(process_id: int, kilobyte_samples: list[int]) -> None:
    """Append the process's anonymous memory, which excludes mapped files, until it exits."""
    with suppress(OSError, TypeError):  # the process has exited
        while True:
            with open(f"/proc/{process_id}/status") as status:
                kilobyte_samples.append(int(re.search(r"RssAnon:\s*(\d+)", status.read())[1]))
            time.sleep(POLL_INTERVAL_SECONDS)


def stop_process(process_id: int) -> None:
    with suppress(ProcessLookupError):  # it exited just as it timed out
        os.kill(process_id, signal.SIGKILL)


def main() -> None:
    timeout, *command = sys.argv[1:]
    start_time = time.perf_counter()
    process_id = os.posix_spawnp(command[0], command, os.environ)
    samples = [0]
    threading.Thread(target=sample_allocations, args=(process_id, samples), daemon=True).start()
    signal.signal(signal.SIGALRM, lambda *_: stop_process(process_id))
    signal.setitimer(signal.ITIMER_REAL, float(timeout))
    _, status, usage = os.wait4(process_id, 0)
    remaining_seconds, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    timed_out = remaining_seconds == 0
    if not timed_out:
        os.sync()
    measurements = {
        "seconds": time.perf_counter() - start_time,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * KILOBYTE,
        "allocated_bytes": max(samples) * KILOBYTE,
        "timed_out": timed_out,
    }
    print("\n" + json.dumps(measurements))
    sys.exit(0 if timed_out else os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
