"""Running a fuzzer's seeds in a child process, and reporting its faults."""

import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import traceback
from collections import Counter

import streamscale as ss

CPU_TIMEOUT_SECONDS = 20  # processor time, which does not grow on a busy machine
# Resident memory: pyarrow reserves what a page header claims but touches only what it reads.
MAX_PEAK_GROWTH_KIB = 256 << 10
MAX_DATA_SEGMENT_BYTES = 8 << 30  # a larger allocation fails instead of exhausting the machine
OUTCOMES_PER_REPORT = 1000


def describe_cause(error):
    """Return the error's type and its innermost line in streamscale, which identify its cause."""
    frames = traceback.extract_tb(error.__traceback__)
    package_frames = [entry for entry in frames if f"streamscale{os.sep}" in entry.filename]
    innermost = (package_frames or frames)[-1]
    return f"{type(error).__name__} at {os.path.basename(innermost.filename)}:{innermost.lineno}"


def get_peak_memory_kib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> 10 if sys.platform == "darwin" else peak


def run_worker(fuzzer_class, directory, seeds, current_seed, connection):
    """Run `seeds` in a child process, which ends at a crash, a hang or an excessive allocation.

    The shared integer `current_seed` tells the parent how far it got. The reports that
    `iter_reports` yields are sent to `connection`.
    """
    fuzzer = fuzzer_class(directory)
    fuzzer.validate_seeds()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_SEGMENT_BYTES, MAX_DATA_SEGMENT_BYTES))
    outcome_counts = Counter()
    for seed in seeds:
        current_seed.value = seed
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
        previous_peak_kib = get_peak_memory_kib()
        target = fuzzer.targets[seed % len(fuzzer.targets)]
        outcome = "accepted"
        try:
            target(random.Random(seed))
        except BaseException as error:  # a Rust panic is not an Exception
            outcome = "rejected"
            if not isinstance(error, ss.StreamscaleError):
                connection.send((seed, describe_cause(error), traceback.format_exc()))
        outcome_counts[f"{target.__name__} {outcome}"] += 1

        growth_kib = get_peak_memory_kib() - previous_peak_kib
        if growth_kib > MAX_PEAK_GROWTH_KIB:
            connection.send((seed, "an excessive allocation", f"{growth_kib >> 10} MiB"))
            break  # the peak cannot be reset, so the remaining seeds need a new process
        if outcome_counts.total() == OUTCOMES_PER_REPORT:
            connection.send(outcome_counts)
            outcome_counts.clear()
    connection.send(outcome_counts)


def iter_reports(fuzzer_class, directory, seeds):
    """Run the range `seeds`. Yield Counters of outcomes, and (seed, cause, details) per fault."""
    context = multiprocessing.get_context("spawn")
    while seeds:
        current_seed = context.RawValue("q", -1)
        receiver, sender = context.Pipe(duplex=False)
        arguments = (fuzzer_class, directory, seeds, current_seed, sender)
        worker = context.Process(target=run_worker, args=arguments, daemon=True)
        worker.start()
        sender.close()
        try:
            while True:
                yield receiver.recv()
        except EOFError:
            worker.join()
        if current_seed.value < 0:
            raise RuntimeError("validate_seeds failed on the unmodified inputs")
        if worker.exitcode:
            yield current_seed.value, "a crash or a hang", f"exit status {worker.exitcode}"
        seeds = range(current_seed.value + 1, seeds.stop)


def main(fuzzer_class, directory, count, first_seed=0):
    """Run `count` seeds, print the faults and a summary, and return the exit status."""
    outcome_counts = Counter()
    fault_counts = Counter()
    start_time = time.monotonic()
    for report in iter_reports(fuzzer_class, directory, range(first_seed, first_seed + count)):
        if isinstance(report, Counter):
            outcome_counts += report
            continue
        seed, cause, details = report
        fault_counts[cause] += 1
        if fault_counts[cause] <= 3:
            print(f"seed {seed}: {cause}", flush=True)
        if fault_counts[cause] == 1:
            print(details, flush=True)
    for name, frequency in [*sorted(outcome_counts.items()), *fault_counts.items()]:
        print(f"{frequency:>9,}  {name}")
    elapsed_seconds = time.monotonic() - start_time
    print(f"{count:,} inputs in {elapsed_seconds:.0f} s: {fault_counts.total()} faults")
    return 1 if fault_counts else 0
