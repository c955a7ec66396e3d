"""A wheel's metadata must admit only installs that can load its prebuilt kernels."""

import os
import subprocess
import sys
import zipfile
from email import message_from_bytes
from importlib.metadata import version

import llvmlite.binding as llvm
import pytest
from packaging.requirements import Requirement

from streamscale.cli import compiling
from streamscale.jit.cache import list_portable_cpus
from tests.support import ROOT

PROBE = """
import sys
import llvmlite.binding as llvm

if "without-avx2" in sys.argv:
    features = llvm.get_host_cpu_features()
    features["avx2"] = False
    llvm.get_host_cpu_features = lambda: features

from streamscale.jit.compiler import kernel

@kernel
def halve(number):
    return number / 2

print(halve(3), "numba" in sys.modules)
"""


def test_wheel_pins_numba_and_has_kernels_for_the_baseline_cpu(tmp_path, monkeypatch):
    wheel_builder = pytest.importorskip("hatchling.builders.wheel")

    def write_empty_kernel(environment):
        assert "NUMBA_OPT" not in environment
        path = tmp_path / environment["NUMBA_CPU_NAME"]
        path.touch()
        return {path}

    monkeypatch.setattr(compiling, "_run_sample_jobs", write_empty_kernel)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("NUMBA_OPT", "1")
    monkeypatch.setenv("NUMBA_CPU_NAME", "znver4")
    builder = wheel_builder.WheelBuilder(str(ROOT))
    (wheel_path,) = builder.build(directory=str(tmp_path), versions=["standard"])

    with zipfile.ZipFile(wheel_path) as wheel:
        names = wheel.namelist()
        metadata_name = next(name for name in names if name.endswith("/METADATA"))
        metadata = message_from_bytes(wheel.read(metadata_name))
    requirements = set(map(Requirement, metadata.get_all("Requires-Dist")))
    assert Requirement(f"numba=={version('numba')}") in requirements
    assert f"-cp{sys.version_info.major}{sys.version_info.minor}-" in wheel_path
    cpu_names = {name.rpartition("/")[2] for name in names if "/prebuilt/" in name}
    assert cpu_names == set(list_portable_cpus())
    assert cpu_names & {"x86-64", "generic"}


@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="needs x86-64")
def test_baseline_kernel_loads_with_and_without_avx2(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)

    def run_probe(*arguments, **variables):
        environment = os.environ | variables | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, tmp_path / "probe.py", *arguments]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run_probe(NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="") == ["1.5", "True"]
    assert run_probe() == ["1.5", "False"]
    assert run_probe("without-avx2") == ["1.5", "False"]
    assert run_probe(NUMBA_CPU_NAME="generic") == ["1.5", "False"]
