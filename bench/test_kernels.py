"""Kernel benchmarks, each over a million values: `pytest bench/test_kernels.py`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.accumulators import moments
from streamscale.accumulators.likelihood import request_power_parameters
from streamscale.accumulators.quantiles import request_exact_quantiles
from streamscale.accumulators.requests import build_moments_request
from streamscale.kernels.blocks import Blocks
from streamscale.kernels.step_evaluator import StepEvaluator
from streamscale.parquet.footer import Footer
from streamscale.parquet.kernels.records import DECODE
from streamscale.parquet.page_batches import iter_page_batches
from streamscale.parquet.page_decoding import decode_blocks
from streamscale.storage.readers import MemoryReader
from streamscale.tuning import get_tuning

COUNT = 1 << 20
VALUES = np.random.default_rng(0).lognormal(size=COUNT)


def copy_blocks():
    return Blocks.from_matrix(VALUES[None].copy())


def accumulate_values(request):
    accumulator = request.create_accumulator()
    accumulator.update(Blocks.from_matrix(VALUES[None]))
    return accumulator


def write_to_memory(table, **options):
    stream = pa.BufferOutputStream()
    pq.write_table(pa.table(table), stream, **options)
    return MemoryReader(stream.getvalue())


def test_moments(benchmark):
    table = benchmark(accumulate_values, build_moments_request(1)).table
    assert moments.compute_std(table, 0)[0] == pytest.approx(VALUES.std())


def test_quantile_bins(benchmark):
    request = next(
        request_exact_quantiles(
            accumulate_values(build_moments_request(1)).table,
            np.array([0.5]),
            get_tuning().accumulator_budget_bytes // 100,
        )
    )
    assert benchmark(accumulate_values, request).bins["count"].sum() == COUNT


def test_power_sketch(benchmark):
    request = next(request_power_parameters(VALUES.min(keepdims=True), VALUES.max(keepdims=True)))
    assert benchmark(accumulate_values, request).sums[..., 0].sum() == COUNT


@pytest.mark.parametrize("method", ["standard", "quantile", "power"])
def test_steps(benchmark, method):
    scaler = ss.fit(VALUES, method)
    evaluator = StepEvaluator.from_plans([scaler._model.columns[0].plan])

    def apply_steps(fresh_blocks):
        evaluator.apply(fresh_blocks)
        return fresh_blocks.values

    result = benchmark.pedantic(apply_steps, setup=lambda: ((copy_blocks(),), {}), rounds=20)
    assert np.array_equal(result, scaler.transform(VALUES))


@pytest.mark.parametrize("distinct", [2, 6, 200, 20_000, COUNT])
def test_page_decoding(benchmark, distinct):
    values = np.random.default_rng(0).integers(0, distinct, COUNT)
    reader = write_to_memory({"x": values}, use_dictionary=distinct < COUNT, compression="none")
    chunks = Footer(reader).build_chunk_table(np.arange(1), np.arange(1)).ravel()
    chunks["route"] = DECODE

    def decode_and_accumulate():
        accumulator = build_moments_request(1).create_accumulator()
        for page_batch in iter_page_batches(reader, chunks):
            accumulator.update(decode_blocks(page_batch))
            page_batch.arena.release_to_pool()
        return accumulator.table

    assert benchmark(decode_and_accumulate)["mean"][0] == pytest.approx(values.mean())


def test_footer_of_ten_thousand_chunks(benchmark):
    reader = write_to_memory({str(i): VALUES[:100] for i in range(100)}, row_group_size=1)
    assert benchmark(Footer, reader).column_metadata.size == 10_000
