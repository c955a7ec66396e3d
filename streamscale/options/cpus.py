"""The number of CPUs that this process may use, which is the default of `threads`."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

PROCESS_DIRECTORY = Path("/proc/self")


def count_usable_cpus() -> int:
    """Return the CPU count under the affinity mask, `PYTHON_CPU_COUNT` and any cgroup quota."""
    cpu_count = os.process_cpu_count() or 1
    return min([cpu_count, *_read_quotas(PROCESS_DIRECTORY)])


@cache  # every call that takes `threads` needs it, however small its input
def _read_quotas(process_directory: Path) -> list[int]:
    """Return the quota in CPUs of the process's cgroup and of each ancestor that has one."""
    quotas = []
    with suppress(OSError):  # only Linux has cgroups
        for directory, filenames in _find_cgroups(process_directory):
            # A cgroup without a limit has no such files, or has "max" (v2) or -1 (v1) in them.
            with suppress(OSError, ValueError):
                text = " ".join((directory / name).read_text() for name in filenames)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas


def _find_cgroups(process_directory: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each visible cgroup that contains the process, with its quota and period files."""
    cgroup_paths: dict[str, Path] = {}
    for line in _read_lines(process_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        cgroup_paths |= dict.fromkeys(controllers.split(","), Path(path))

    for line in _read_lines(process_directory / "mountinfo"):
        fields = line.split(" ")
        filesystem_type, _, mount_options = fields[-3:]
        if filesystem_type == "cgroup2":
            cgroup_path = cgroup_paths.get("")
            filenames = ["cpu.max"]
        elif filesystem_type == "cgroup" and "cpu" in mount_options.split(","):
            cgroup_path = cgroup_paths.get("cpu")
            filenames = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may mount only its own subtree of the hierarchy.
        mount_root, mount_point = map(_decode_path, fields[3:5])
        relative_path = Path()
        if cgroup_path and cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
        for ancestor in (relative_path, *relative_path.parents):
            yield mount_point / ancestor, filenames


def _read_lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines()))


def _decode_path(field: str) -> Path:
    """Decode the octal escapes that mountinfo uses for whitespace and backslashes."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
