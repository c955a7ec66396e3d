"""The counts in a file transform's report, and the provenance in its footer."""

import json
import math

import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.output.report import Counts


@pytest.mark.parametrize(
    "write_options",
    [
        {},
        {"use_dictionary": False},
        {"write_statistics": False},
        {"use_dictionary": False, "use_byte_stream_split": ["x"]},
    ],
)
def test_report_counts_values_outside_training_range(write, tmp_path, write_options):
    scaler = ss.fit(write({"x": [0.0, 10.0], "s": ["a", "b"]}))
    values = [-1, -1, 0, 5, 10, 11, 11, 11, math.inf, -math.inf, math.nan, None] * 2 + [3.0] * 12
    source = write({"x": values, "s": ["a"] * 36}, row_group_size=12, **write_options)

    report = scaler.transform_files(source, tmp_path / "out")

    assert report.columns == {"x": Counts(below=4, above=6, infinite=4)}
    assert (report.rows, report.files, report.left) == (36, 1, {"s": "text"})
    assert pq.read_table(tmp_path / "out")["x"][8:10].to_pylist() == [math.inf, -math.inf]


def test_scaling_a_scaled_column_requires_rescale(write, tmp_path):
    once = tmp_path / "once"
    twice = tmp_path / "twice"
    scaler = ss.scale(write({"x": [1, 3], "y": [2, 6]}), once, columns="x")
    for scale_again in (
        lambda: scaler.transform_files(once, twice),
        lambda: ss.scale(once, twice),
        lambda: scaler.scan(once),
    ):
        with pytest.raises(ss.DataError, match=r"'x'.*once.*rescale"):
            scale_again()
    assert ss.scale(once, tmp_path / "other", columns="y").columns == ["y"]


def test_inverses_must_be_applied_in_reverse_order(write, tmp_path):
    once = tmp_path / "once"
    twice = tmp_path / "twice"
    first_scaler = ss.scale(write({"x": [1, 3], "y": [2, 6]}), once, columns="x")
    second_scaler = ss.scale(once, twice, "minmax", rescale=True)
    partly_restored = tmp_path / "partly_restored"
    restored = tmp_path / "restored"

    with pytest.raises(ss.DataError, match=r"'x'.*twice"):
        first_scaler.inverse_transform_files(twice, partly_restored)
    second_scaler.inverse_transform_files(twice, partly_restored)
    first_scaler.inverse_transform_files(partly_restored, restored)

    assert pq.read_table(restored).to_pydict() == {"x": [1, 3], "y": [2, 6]}
    record = json.loads(pq.read_metadata(restored).metadata[b"streamscale"])
    assert record == {"version": 2, "columns": {}, "unscaled": [], "inverted": ["x", "y"]}


def test_predictions_without_provenance_can_be_inverted(write, tmp_path):
    scaler = ss.fit(write({"price": [100, 300], "size": [1, 2]}))
    scaler.inverse_transform_files(write({"price": [0.505]}), tmp_path / "out", columns="price")
    assert pq.read_table(tmp_path / "out")["price"].to_pylist() == [250.5]
