"""Measuring, on however few cores, what would keep each pass from using many."""

import ctypes
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest import mock

import numba
import numpy as np

import streamscale as ss
from bench.job import Job

SAMPLED_CPU_SECONDS = 1  # for each pass
SAMPLE_COUNTS = np.zeros(2, np.int64)  # without the GIL, and with it
SAMPLE_COUNTS_ADDRESS = SAMPLE_COUNTS.ctypes.data

type Pass = Callable[[int], object]
"""Runs a pass on the given number of threads."""

has_gil = numba.types.ExternalFunction("PyGILState_Check", numba.int32())


def profile_passes(job: Job) -> dict[str, dict[str, list[float]]]:
    outputs = (f"{job.output}-{index}" for index in count())

    def run_fit(thread_count: int) -> ss.Scaler:
        return ss.fit(job.source, **job.fit_options, threads=thread_count)

    def run_transform(thread_count: int) -> None:
        scaler.transform_files(job.source, next(outputs), threads=thread_count)

    scaler = run_fit(2)
    passes = (run_fit, run_transform)
    task_counts = list(map(count_tasks, passes))  # first, since this also does the imports
    profiles = list(map(sample_cpu_time, passes))
    metrics = {name: [profile[name] for profile in profiles] for name in profiles[0]}
    return {"pass_metrics": metrics | {"tasks": task_counts}}


def count_tasks(run_pass: Pass) -> int:
    submit = ThreadPoolExecutor.submit
    with mock.patch.object(ThreadPoolExecutor, "submit", autospec=True, side_effect=submit) as spy:
        run_pass(32)
    return spy.call_count


def sample_cpu_time(run_pass: Pass) -> dict[str, float]:
    """Return a pass's CPU seconds, and the fractions on the calling thread and under the GIL."""
    SAMPLE_COUNTS[:] = 0
    ctypes.CDLL(None).signal(signal.SIGPROF, record_sample.ctypes)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    thread_start = time.thread_time()
    process_start = time.process_time()
    run_count = 0
    while (cpu_seconds := time.process_time() - process_start) < SAMPLED_CPU_SECONDS:
        run_pass(2)
        run_count += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    return {
        "CPU seconds": cpu_seconds / run_count,
        "calling thread": (time.thread_time() - thread_start) / cpu_seconds,
        "GIL": SAMPLE_COUNTS[1] / SAMPLE_COUNTS.sum(),
    }


@numba.extending.intrinsic
def get_counts_pointer(typing_context):
    def generate_code(context, builder, signature, arguments):
        address = context.get_constant(numba.intp, SAMPLE_COUNTS_ADDRESS)
        return builder.inttoptr(address, context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.int64)(), generate_code


@numba.cfunc("void(int32)")
def record_sample(signal_number):
    """Handle SIGPROF on whichever thread is running, where Python code could not run."""
    get_counts_pointer()[has_gil()] += 1
