"""Writing the inputs of a benchmark run, and installing streamscale for it."""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from bench.competitors import START_UP
from bench.datasets import DataDirectory, reset_directory
from bench.runner import ROOT
from bench.workload_types import Workload
from bench.workloads import WORKLOADS


def install_package(data: DataDirectory) -> Path:
    """Install a wheel of the checkout, as users would, unless the installed one is current."""
    package_directory = data.root / "package"
    if _is_current(package_directory):
        return package_directory
    print("installing streamscale", flush=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation"]
    command += ["--no-deps", "--target", reset_directory(package_directory), ROOT]
    environment = {"NUMBA_CACHE_DIR": str(data.kernel_directory), **os.environ}
    subprocess.run(command, env=environment, check=True)
    return package_directory


def _is_current(package_directory: Path) -> bool:
    for source_path in ROOT.glob("streamscale/**/*.py"):
        installed_path = package_directory / source_path.relative_to(ROOT)
        if not installed_path.exists() or installed_path.read_bytes() != source_path.read_bytes():
            return False
    return True


def prepare_workloads(data: DataDirectory, workloads: list[Workload]) -> None:
    # Datasets hold closures and cannot be pickled, so a process is told where to find one.
    references = {
        (competitor.dataset or workload.dataset): (workload.name, index)
        for workload in workloads
        for index, competitor in enumerate(workload.competitors)
    }
    data.ensure_dataset(START_UP.dataset)
    generated = [reference for dataset, reference in references.items() if not dataset.origin]
    converted = [reference for dataset, reference in references.items() if dataset.origin]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        installation = pool.submit(install_package, data)
        for group in (generated, converted):
            futures = [pool.submit(_write_input, data, *reference) for reference in group]
            for future in futures:
                future.result()
        installation.result()


def _write_input(data: DataDirectory, workload_name: str, competitor_index: int) -> None:
    workload = WORKLOADS[workload_name]
    data.ensure_dataset(workload.competitors[competitor_index].dataset or workload.dataset)
