"""Outputs that exceed the largest upload to S3, with that limit lowered."""

# ruff: noqa: F811
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.s3 import bucket, s3  # noqa: F401

FRAME = pl.DataFrame({"x": np.random.default_rng(0).random(300_000)})  # 2.4 MB as Parquet


@pytest.fixture(autouse=True)
def lower_limits(tune):
    tune(max_upload_bytes=2 << 20, upload_sample_bytes=1 << 16)


@pytest.mark.parametrize("source_type", ["csv", "arrow", "lazy", "frame"])
def test_oversized_output_is_rejected_before_writing(source_type, s3, bucket, tmp_path):
    def make_source(frame):
        frame.write_csv(tmp_path / "in.csv")
        frame.write_ipc(tmp_path / "in.arrow", record_batch_size=10_000)
        sources = {"lazy": frame.lazy(), "frame": frame}
        return sources.get(source_type, tmp_path / f"in.{source_type}")

    with pytest.raises(ss.OptionError, match="split the source"):
        ss.scale(make_source(FRAME), f"{bucket}/out.parquet")
    assert not s3.read_objects(bucket)
    assert ss.scale(make_source(FRAME[:150_000]), f"{bucket}/out.parquet").rows == 150_000


def test_estimate_depends_on_compression_and_output_format(s3, bucket):
    compressible = pl.LazyFrame({"x": np.tile([1 / 3, 2 / 3], 150_000)})
    assert ss.scale(compressible, f"{bucket}/out.parquet").rows == 300_000
    with pytest.raises(ss.OptionError, match="split the source"):
        ss.scale(compressible, f"{bucket}/out.csv")


def test_stream_of_unknown_size_stops_at_the_limit(s3, bucket):
    table = FRAME.to_arrow()
    stream = pa.RecordBatchReader.from_batches(table.schema, table.to_batches(10_000))
    with pytest.raises(ss.StorageError, match="split the source"):
        ss.fit(FRAME).transform_files(stream, f"{bucket}/out.parquet")
    assert not any(name.endswith("out.parquet") for name in s3.read_objects(bucket))
