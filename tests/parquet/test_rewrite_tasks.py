"""How a rewrite is divided into tasks, which must not affect the output's bytes."""

import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.parquet.rewrite import page_encoding
from streamscale.storage.readers import Reader


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    row_count = 60_000
    columns = {
        "key": pa.array(["a", "b", "c"]).take(rng.integers(0, 3, row_count)),
        "rating": pa.array(rng.integers(0, 9, row_count), mask=rng.random(row_count) < 0.1),
        "price": rng.integers(0, 3000, row_count) / 4,
        "noise": rng.random(row_count),
        "unscaled": rng.random(row_count),
        "vector": pa.FixedSizeListArray.from_arrays(rng.random(3 * row_count), 3),
    }
    return pa.table(columns)


@pytest.fixture(autouse=True)
def small_tasks_on_eight_cpus(tune, monkeypatch):
    tune(rewrite_task_bytes=100_000)
    monkeypatch.setattr("streamscale.execution.workers.count_usable_cpus", lambda: 8)


@pytest.mark.parametrize("use_dictionary", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"by": "key"}, {"missing_values": 1}, {"method": "fill(0) | standard"}],
    ids=str,
)
def test_output_bytes_are_independent_of_thread_count(
    write, tmp_path, table, use_dictionary, options
):
    write_options = {"row_group_size": 45_000, "max_rows_per_page": 2000, "compression": "zstd"}
    source = write(table, use_dictionary=use_dictionary, **write_options)
    scaler = ss.fit(source, columns=["rating", "price", "noise", "vector"], **options)
    outputs = {thread_count: tmp_path / str(thread_count) for thread_count in (1, 2, 8)}

    for thread_count, output in outputs.items():
        scaler.transform_files(source, output, threads=thread_count)

    assert len({output.read_bytes() for output in outputs.values()}) == 1
    assert pq.read_table(outputs[1]).to_pydict() == scaler.transform(table).to_pydict()


def test_calling_thread_reads_no_pages(write, tmp_path, table, monkeypatch):
    source = write(table.select(["rating", "price", "noise"]), row_group_size=20_000)
    scaler = ss.fit(source)
    pages_stop = source.stat().st_size - (100 << 10)  # later reads may be for the footer
    byte_counts = Counter()
    read_into = Reader.read_into

    def count_page_bytes(reader, out, offset):
        if offset < pages_stop:
            is_main_thread = threading.current_thread() is threading.main_thread()
            byte_counts["main" if is_main_thread else "worker"] += len(out)
        read_into(reader, out, offset)

    monkeypatch.setattr(Reader, "read_into", count_page_bytes)
    scaler.transform_files(source, tmp_path / "out", threads=4)

    assert byte_counts["worker"] >= pages_stop
    assert byte_counts["main"] == 0


def test_unevenly_compressed_chunk_is_read_in_bounded_batches(write, tmp_path, tune, monkeypatch):
    values = np.r_[np.zeros(3_000_000), np.random.default_rng(0).random(200_000)]
    options = {"use_dictionary": False, "compression": "zstd", "row_group_size": len(values)}
    source = write({"x": values}, **options)
    value_counts = []
    finalize_pages = page_encoding.finalize_pages

    def record_value_count(batch):
        value_counts.append(batch.pages["count"].sum())
        return finalize_pages(batch)

    tune(rewrite_task_bytes=4 << 20)
    monkeypatch.setattr(page_encoding, "finalize_pages", record_value_count)
    ss.scale(source, tmp_path / "out", "max", threads=4)

    assert max(value_counts) < 1_200_000
    assert np.array_equal(pq.read_table(tmp_path / "out")["x"], values / values.max())


@pytest.mark.parametrize("options", [{}, {"by": "key"}], ids=str)
def test_dictionary_that_fills_a_batch_is_written_once(write, tmp_path, options):
    rng = np.random.default_rng(0)
    table = pa.table({"x": rng.integers(0, 13_000, 100_000) / 8, "key": np.zeros(100_000, int)})
    source = write(table, max_rows_per_page=100_000, compression="none")
    scaler = ss.scale(source, tmp_path / "out", columns="x", **options)
    assert pq.read_table(tmp_path / "out").equals(scaler.transform(table))
