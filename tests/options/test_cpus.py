"""The default thread count, against mock /proc and cgroup directories."""

import os
import subprocess
import sys

import pytest

from streamscale.options import cpus


def make_v1_files(directory, quota):
    return {f"{directory}cpu.cfs_quota_us": quota, f"{directory}cpu.cfs_period_us": "100000"}


V1_MOUNT = "cgroup cgroup rw,cpu,cpuacct"
V2_MOUNT = "cgroup2 cgroup2 rw"
CASES = {
    "v2 root": ("0::/", "/", V2_MOUNT, {"cpu.max": "200000 100000"}, 2),
    "v2 nested": ("0::/a/b", "/", V2_MOUNT, {"a/b/cpu.max": "150000 100000"}, 2),
    "v2 ancestor": (
        "0::/a/b/c",
        "/",
        V2_MOUNT,
        {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000", "a/b/c/cpu.max": "max 1"},
        2,
    ),
    "v2 sibling": ("0::/a", "/", V2_MOUNT, {"b/cpu.max": "200000 100000"}, 64),
    "v2 above the affinity mask": ("0::/", "/", V2_MOUNT, {"cpu.max": "9900000 100000"}, 64),
    "v1 nested": ("5:cpuset:/x\n4:cpu,cpuacct:/a", "/", V1_MOUNT, make_v1_files("a/", "50000"), 1),
    "v1 container": ("4:cpu,cpuacct:/pod/a", "/pod/a", V1_MOUNT, make_v1_files("", "200000"), 2),
    "v1 unlimited": ("4:cpu,cpuacct:/", "/", V1_MOUNT, make_v1_files("", "-1"), 64),
}


@pytest.mark.parametrize("case", CASES)
def test_cpu_count_respects_cgroup_quota(case, tmp_path, monkeypatch):
    membership, mount_root, mount_type, files, expected_count = CASES[case]
    for name, text in files.items():
        path = tmp_path / "cgroup mount" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        f"2 1 0:2 {mount_root} {tmp_path}/cgroup\\040mount rw - {mount_type}\n"
    )
    monkeypatch.setattr(cpus, "PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cpus.count_usable_cpus() == expected_count


def test_cpu_count_without_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cpus, "PROCESS_DIRECTORY", tmp_path)
    assert cpus.count_usable_cpus() == os.process_cpu_count()


def test_cpu_count_respects_python_cpu_count():
    code = "from streamscale.options.cpus import count_usable_cpus; print(count_usable_cpus())"
    environment = os.environ | {"PYTHON_CPU_COUNT": "1"}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=environment)) == 1
