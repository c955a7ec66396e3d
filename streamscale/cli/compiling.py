"""The `compile` command. The build of a wheel compiles the same kernels."""

import os
import sys
from pathlib import Path

import click

from streamscale.cli.help import Command
from streamscale.cli.printing import print_line
from streamscale.errors import StorageError, StreamscaleError
from streamscale.messages import format_count
from streamscale.options.cpus import count_usable_cpus

_MAX_PROCESS_COUNT = 4  # each process also compiles the routines that kernels share


@click.command("compile", cls=Command, epilog="streamscale compile")
def compile_kernels() -> None:
    """Compile every kernel now, so that no job has to."""
    print_line("Compiling the kernels that are missing")
    files = compile_for_host()
    directories = " and ".join(sorted({str(file.parent) for file in files}))
    print_line(f"{format_count(len(files), 'kernel')} in {directories}")


def compile_for_host() -> set[Path]:
    """Compile the kernels for this host's CPU class or `NUMBA_CPU_NAME`, and return their files."""
    from streamscale.jit.cache import list_portable_cpus

    environment = dict(os.environ)
    if "NUMBA_CPU_NAME" not in environment:
        environment |= {"NUMBA_CPU_NAME": list_portable_cpus()[0], "NUMBA_CPU_FEATURES": ""}
    return _run_sample_jobs(environment)


def compile_for_wheel() -> set[Path]:
    """Compile the kernels for every host that a wheel's tag admits, and return their files."""
    from streamscale.jit.cache import CODEGEN_VARIABLES, list_portable_cpus

    # An install has numba's default settings, whatever those of the build are.
    environment = {key: value for key, value in os.environ.items() if key not in CODEGEN_VARIABLES}
    files: set[Path] = set()
    for cpu_name in list_portable_cpus():
        target_variables = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": ""}
        files |= _run_sample_jobs(environment | target_variables)
    return files


def _run_sample_jobs(environment: dict[str, str]) -> set[Path]:
    """Return the kernel files that the jobs use. numba fixes its target once for each process."""
    import subprocess
    from concurrent.futures import ThreadPoolExecutor

    # The subprocesses must import this package, which build isolation removes from PYTHONPATH.
    program = (
        f"import runpy, sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
        "runpy.run_module('streamscale.cli.sample_jobs', run_name='__main__', alter_sys=True)"
    )
    command = [sys.executable, "-P", "-c", program]
    shard_count = min(count_usable_cpus(), _MAX_PROCESS_COUNT)

    def run_shard(shard_index: int) -> list[str]:
        arguments = [*command, str(shard_index), str(shard_count)]
        process = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, text=True)
        if process.returncode:
            raise StreamscaleError("the kernels could not be compiled")
        return process.stdout.splitlines()

    with ThreadPoolExecutor(shard_count) as pool:
        files = {Path(path) for paths in pool.map(run_shard, range(shard_count)) for path in paths}
    if not all(file.exists() for file in files):
        raise StorageError(
            "the kernels cannot be saved; set NUMBA_CACHE_DIR to a writable directory"
        )
    return files
