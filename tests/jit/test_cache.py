import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq

from streamscale.kernels.blocks import REPEATED
from tests.support import COMMAND, ROOT


def copy_package(directory):
    compiled = shutil.ignore_patterns("__pycache__", "prebuilt")
    return shutil.copytree(ROOT / "streamscale", directory / "streamscale", ignore=compiled)


def start_command(source, output, **environment):
    base_environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    return subprocess.Popen(
        [*COMMAND, "fit" if output.suffix == ".json" else "scale", source, "-o", output],
        cwd=source.parent,
        env=base_environment | {key: str(value) for key, value in environment.items()},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_concurrent_processes_share_cold_cache(write, tmp_path):
    source = write({"x": [1, 3]})
    cache_directory = tmp_path / "cache"
    processes = [
        start_command(source, tmp_path / f"{i}.json", NUMBA_CACHE_DIR=cache_directory)
        for i in range(6)
    ]
    messages = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 6
    assert max(message.count("compiling") for message in messages) == 1
    assert len({(tmp_path / f"{i}.json").read_bytes() for i in range(6)}) == 1

    kernels = [path.name.partition("-")[0] for path in (cache_directory / "streamscale").iterdir()]
    assert "update_moments" in kernels
    assert not {"update_intervals", "transform_dense", "apply_quantile_curve"} & set(kernels)
    assert (
        start_command(
            source, tmp_path / "warm.json", NUMBA_CACHE_DIR=cache_directory
        ).communicate()[1]
        == ""
    )


def test_only_output_directory_must_be_writable(write, tmp_path):
    # Permissions do not restrict root, but a file in place of a directory does.
    package = copy_package(tmp_path)
    for directory in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (directory / "__pycache__").touch()
    home = tmp_path / "home"
    home.touch()
    process = start_command(write({"x": [1, 3]}), tmp_path / "out", HOME=home, XDG_CACHE_HOME=home)
    assert "compiling" in process.communicate()[1]
    assert pq.read_table(tmp_path / "out")["x"].to_pylist() == [-1, 1]


PROBE = """
from streamscale.kernels.blocks import REPEATED
from streamscale.jit.compiler import kernel

def make_adder(step):
    @kernel
    def add(number):
        return number + step + REPEATED

    return add
"""


def test_kernel_is_recompiled_only_when_dependency_changes(tmp_path):
    def run_probe(directory):
        """Return the results of two kernels, and the number of files in the cache."""
        code = "from streamscale.kernels.probe import *; print(make_adder(1)(0), make_adder(2)(0))"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(directory)}
        stdout = subprocess.check_output(
            [sys.executable, "-c", code], cwd=directory, env=environment
        )
        return [int(word) for word in stdout.split()], len(os.listdir(tmp_path / "streamscale"))

    def append_to_module(name, text):
        with (tmp_path / "b/streamscale" / name).open("a") as file:
            file.write(text)

    for directory in "ab":
        (copy_package(tmp_path / directory) / "kernels/probe.py").write_text(PROBE)
    assert run_probe(tmp_path / "a") == ([1 + REPEATED, 2 + REPEATED], 2)
    append_to_module("kernels/moments.py", "UNRELATED = 1\n")
    assert run_probe(tmp_path / "b") == ([1 + REPEATED, 2 + REPEATED], 2)
    append_to_module("kernels/blocks.py", "REPEATED = 40\n")
    assert run_probe(tmp_path / "b") == ([41, 42], 4)
    append_to_module("version.py", "__version__ = '99'\n")
    assert run_probe(tmp_path / "b") == ([41, 42], 6)
