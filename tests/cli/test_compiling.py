"""`streamscale compile`, and a package that includes its compiled kernels, as a wheel does."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from importlib import import_module

import duckdb
import fastparquet
import numpy as np
import polars as pl
import pytest

from streamscale.cli import run
from streamscale.cli.compiling import compile_for_wheel
from streamscale.jit.cache import list_portable_cpus
from streamscale.jit.compiler import Kernel
from tests.jit.test_cache import copy_package
from tests.support import ROOT

SCALE_SCRIPT = """
from streamscale.cli import run
for arguments in sys.argv[1:]:
    assert run(["scale", "-o", "out.parquet", "--overwrite", *arguments.split()]) == 0
"""
FIT_SCRIPT = """
import numpy as np, streamscale as ss
ss.fit(np.random.default_rng(2).normal(size=999)).save("scaler.json", overwrite=True)
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    package = copy_package(tmp_path_factory.mktemp("installed"))
    prebuilt = package / "jit/prebuilt"
    prebuilt.mkdir()
    for file in compile_for_wheel():
        shutil.copy(file, prebuilt)
    return package


def requires_compiler(package, directory, code, *arguments):
    """Return whether `code` imports numba when run with no home and no writable kernel cache."""
    environment = {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": os.devnull}
    command = [
        sys.executable,
        "-c",
        f"import sys\n{code}\nprint('numba' in sys.modules)",
        *arguments,
    ]
    output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
    return output.split()[-1] == "True"


def test_compile_prints_kernel_count_and_directory(package, capsys):
    assert run(["compile"]) == 0
    count, directory = re.search(r"(\d+) kernels in (.*)", capsys.readouterr().out).groups()
    assert int(count) * len(list_portable_cpus()) == len(os.listdir(package / "jit/prebuilt"))
    assert os.path.isdir(directory)


def test_sample_jobs_call_every_kernel(package):
    paths = [path.relative_to(ROOT) for path in (ROOT / "streamscale").rglob("*.py")]
    names = [
        ".".join(path.with_suffix("").parts)
        for path in paths
        if b"kernel\n" in (ROOT / path).read_bytes()
    ]
    values = [value for name in names for value in vars(import_module(name)).values()]
    kernels = {value for value in values if isinstance(value, Kernel)}
    compiled_counts = Counter(
        name.rpartition("-")[0] for name in os.listdir(package / "jit/prebuilt")
    )
    expected_names = [kernel.__name__ for kernel in kernels] * len(list_portable_cpus())
    uncalled_kernels = Counter(expected_names) - compiled_counts
    assert len(kernels) > 20
    assert not uncalled_kernels, "add a job to cli/sample_jobs.py, or make the kernel a routine"


def test_files_from_other_writers_need_no_compiler(package, tmp_path):
    rng = np.random.default_rng(1)
    frame = pl.DataFrame(
        {
            "a": rng.integers(1, 9, 70_000, np.int8),
            "b": pl.Series(rng.lognormal(size=70_000)).scatter([3, 5], None),
            "shop": rng.choice(["north", "south"], 70_000),
        }
    )
    frame.write_parquet(tmp_path / "polars.parquet")
    frame.write_csv(tmp_path / "text.csv")
    duckdb.from_arrow(frame.to_arrow()).write_parquet(str(tmp_path / "duckdb.parquet"))
    fastparquet.write(str(tmp_path / "fast.parquet"), frame.to_pandas())
    methods = [f"--method {method}" for method in ("maxabs", "fill(mean)|mad", "quantile", "power")]
    flags = [*methods, "--by shop", "--where a>2", "--weights a", "--missing-values 2 --clip"]
    jobs = [f"{file} {flag}" for file in os.listdir(tmp_path) for flag in flags]
    assert not requires_compiler(package, tmp_path, SCALE_SCRIPT, *jobs)


WITHOUT_AVX2 = """
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features["avx2"] = False
llvm.get_host_cpu_features = lambda: features
"""
ANOTHER_NUMBA = """
import types
sys.modules["numba._version"] = types.SimpleNamespace(get_versions=lambda: {"version": "0.99.0"})
"""


@pytest.mark.parametrize(
    ("prelude", "needs_compiler"),
    [(WITHOUT_AVX2, False), (ANOTHER_NUMBA, True)],
    ids=["without AVX2", "numba that the wheel excludes"],
)
def test_other_hosts_give_identical_results(package, tmp_path, prelude, needs_compiler):
    assert not requires_compiler(package, tmp_path, FIT_SCRIPT)
    expected = (tmp_path / "scaler.json").read_text()
    assert requires_compiler(package, tmp_path, prelude + FIT_SCRIPT) == needs_compiler
    assert (tmp_path / "scaler.json").read_text() == expected
