"""`rank` and `over=`, against pandas, through every interface."""

import pickle

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streamscale as ss
from streamscale.sklearn import StreamScaler
from tests.panels import (
    FEATURES,
    PANEL,
    REFERENCES,
    SHUFFLED,
    compute_expected,
    generate_panel,
    to_matrix,
    write_parts,
)


@pytest.fixture(scope="module")
def scaler():
    """A scaler whose training data has none of the dates of `PANEL`."""
    return ss.fit(generate_panel(seed=1), "rank(over=date)")


@pytest.mark.parametrize("method", REFERENCES)
def test_method_matches_pandas_in_frames_and_files(write, tmp_path, method):
    ss.fit(generate_panel(seed=1), method).save(tmp_path / "scaler.json")
    scaler = pickle.loads(pickle.dumps(ss.load(tmp_path / "scaler.json")))
    expected = compute_expected(SHUFFLED, method)
    assert_allclose(to_matrix(scaler.transform(SHUFFLED)), expected, atol=1e-12)

    scaler.transform_files(write(PANEL, row_group_size=100), tmp_path / "out.parquet")
    result = pq.read_table(tmp_path / "out.parquet")
    assert_array_equal(to_matrix(result), to_matrix(scaler.transform(PANEL)))
    assert result.select(["date", "sector"]) == PANEL.select(["date", "sector"])
    assert result["gaps"].null_count == (0 if "fill" in method else PANEL["gaps"].null_count)


@pytest.mark.parametrize("size", [5, 33, 3000])
def test_rank_equals_pandas_on_extreme_distributions(size):
    rng = np.random.default_rng(size)
    special_values = [-np.inf, np.inf, 0.0, -0.0, np.nan, 5e-324, 1.7e308, -1.7e308]
    frame = pd.DataFrame(
        {
            "date": 1,
            "x": rng.choice(special_values, size),
            "ties": np.where(
                rng.random(size) < 0.02, -1e300, 1 + rng.integers(0, 999, size) * 2e-16
            ),
            "gaps": rng.normal(size=size) * 10.0 ** rng.integers(-300, 300, size),
        }
    )
    result = ss.fit(generate_panel(), "rank(over=date)").transform(frame)
    assert_array_equal(result[FEATURES], frame[FEATURES].rank(pct=True))


@pytest.mark.parametrize("method", ["standard(over=date)", "minmax(over=date)", "mad(over=[date])"])
def test_infinity_stays_infinite_and_is_excluded_from_statistics(method):
    frame = pd.DataFrame({"date": 1, "x": [-np.inf, 1, 2, 7, np.inf]})
    result = ss.fit(frame, method, on_inf="skip").transform(frame)
    assert_allclose(result["x"], [-np.inf, *REFERENCES[method](frame["x"][1:4]), np.inf])


CONTAINERS = {
    "pandas": lambda scaler: scaler.transform(SHUFFLED.to_pandas()),
    "pandas index": lambda scaler: scaler.transform(SHUFFLED.to_pandas().set_index("date")),
    "polars": lambda scaler: scaler.transform(pl.DataFrame(SHUFFLED)),
    "chunks": lambda scaler: scaler.transform(pa.Table.from_batches(SHUFFLED.to_batches(70))),
    "rows": lambda scaler: pa.Table.from_pylist(scaler.transform(SHUFFLED.to_pylist())),
    "relation": lambda scaler: scaler.transform(duckdb.from_arrow(SHUFFLED)).pl(),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_frames_accept_any_row_order(scaler, container):
    assert_array_equal(to_matrix(CONTAINERS[container](scaler)), compute_expected(SHUFFLED))


def test_frame_in_any_order_is_written_to_a_file(scaler, tmp_path):
    scaler.transform_files(SHUFFLED, tmp_path / "out.parquet")
    assert_array_equal(
        to_matrix(pq.read_table(tmp_path / "out.parquet")), compute_expected(SHUFFLED)
    )


def test_empty_frame_stays_empty(scaler):
    assert scaler.transform(pl.DataFrame(PANEL[:0]).lazy()).collect().shape == (0, 5)
    assert scaler.transform(PANEL[:0]).shape == (0, 5)


def test_streams_are_regrouped_and_must_be_sorted(scaler, write, tmp_path):
    result = scaler.transform(PANEL.to_reader(37)).read_all()
    assert_array_equal(to_matrix(result), compute_expected(PANEL))
    scaler.transform_files(pl.scan_parquet(write(PANEL, row_group_size=37)), tmp_path / "out.arrow")
    assert_array_equal(to_matrix(pl.read_ipc(tmp_path / "out.arrow")), compute_expected(PANEL))
    with pytest.raises(ss.DataError, match="sort the data by 'date'"):
        scaler.transform(SHUFFLED.to_reader(37)).read_all()


@pytest.mark.parametrize("engine", ["streaming", "in-memory"])
@pytest.mark.parametrize("interface", ["scan", "LazyFrame"])
def test_queries_rank_before_they_filter_and_slice(scaler, tmp_path, interface, engine):
    source = write_parts(PANEL, tmp_path / "data", [0, 300, 500, 1000])
    query = (
        scaler.scan(source) if interface == "scan" else scaler.transform(pl.scan_parquet(source))
    )
    expected = compute_expected(PANEL)
    assert_array_equal(to_matrix(query.collect(engine=engine)), expected)
    assert_array_equal(to_matrix(query.head(50).collect(engine=engine)), expected[:50])
    filtered = query.filter(pl.col("sector") == "a").select("x").collect(engine=engine)
    assert_array_equal(filtered["x"], expected[PANEL["sector"].to_numpy() == "a", 0])


def test_columns_mix_over_with_fitted_methods_groups_and_indicators(write, tmp_path):
    method = {"x": "standard", "ties": "rank(over=date)", "gaps": "rank(over=date) | fill(0, True)"}
    source = write(PANEL, row_group_size=100)
    scaler = ss.scale(source, tmp_path / "out.parquet", method, by="sector")
    frame = PANEL.to_pandas()
    expected = np.nan_to_num(compute_expected(PANEL))
    expected[:, 0] = frame.groupby("sector")["x"].transform(REFERENCES["standard(over=date)"])
    for result in (
        pq.read_table(tmp_path / "out.parquet"),
        scaler.transform(PANEL),
        scaler.scan(source).collect(),
    ):
        assert_allclose(to_matrix(result), expected, atol=1e-12)
        assert_array_equal(result["gaps_missing"], frame["gaps"].isna())
    only_fitted = scaler.transform(PANEL.drop_columns("date"), columns="x")
    assert_allclose(scaler.inverse_transform(only_fitted, columns="x")["x"], PANEL["x"])


def test_fitted_operation_may_precede_over():
    frame = PANEL.to_pandas()
    scaler = ss.fit(frame, "fill(median) | standard(over=date)", columns="gaps", ddof=1)
    groups = frame["gaps"].fillna(frame["gaps"].median()).groupby(frame["date"])
    expected = groups.transform(lambda x: (x - x.mean()) / x.std() if x.nunique() > 1 else 0 * x)
    assert_allclose(scaler.transform(frame)["gaps"], expected, atol=1e-12)


def test_update_and_merge_keep_the_transform(scaler, caplog):
    updated = scaler.update(PANEL)
    merged = ss.merge(scaler, ss.fit(PANEL, "rank(over=date)"))
    assert "must not share a value of 'date'" in caplog.text
    for combined in (updated, merged):
        assert combined.rows == scaler.rows + len(PANEL)
        assert_array_equal(to_matrix(combined.transform(PANEL)), compute_expected(PANEL))


def test_outputs_record_the_key_in_the_identity_of_the_scaler():
    by_date = ss.fit(PANEL, "rank(over=date)").transform(PANEL)
    by_sector = ss.fit(PANEL, "rank(over=sector)").transform(PANEL)
    assert by_date.schema.metadata != by_sector.schema.metadata


def test_diagnostics_describe_the_original_values(scaler, tmp_path):
    assert not scaler.check(PANEL)
    assert scaler.check(pl.DataFrame(PANEL).with_columns(pl.col("x") * 10))
    scaler.report(tmp_path / "report.html", PANEL)
    assert (tmp_path / "report.html").read_text().count("depends on over=") == len(FEATURES)


def test_stream_scaler_applies_a_fitted_scaler(scaler):
    result = StreamScaler(scaler=scaler).fit_transform(SHUFFLED.to_pandas())
    assert_array_equal(to_matrix(result), compute_expected(SHUFFLED))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("rank", {}, "requires over"),
        ("rank(over=3)", {}, "over takes a column name"),
        ("rank(over=[])", {}, "over takes a column name"),
        ("log(over=date)", {}, "operations that take over"),
        ("rank(over=dat)", {}, "did you mean 'date'"),
        ("rank(over=date) | standard", {}, r"standard .* cannot follow rank\(over=date\)"),
        ("rank(over=date) | l2", {}, r"l2 and rank\(over=date\)"),
        ("rank(over=date) | mad(over=sector)", {}, "different keys"),
        ("rank(over=date)", {"weights": "x"}, "weights cannot be used with rank"),
        ("standard | rank(over=date)", {"by": "sector"}, "group of by"),
        ("rank(over=date)", {"by": "sector", "clip": True}, "by and clip"),
        ("rank(over=date)", {"columns": "vector"}, "over= .* 'vector' holds lists"),
    ],
)
def test_invalid_fit_names_the_combination(method, options, message):
    table = PANEL.append_column("vector", [[[1.0, 2.0]] * len(PANEL)])
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(table, method, **options)


UNSUPPORTED_CALLS = {
    "row": lambda scaler: scaler.transform(PANEL[:1].to_pylist()[0] | {"gaps": 1.0}),
    "row with a null": lambda scaler: scaler.transform(PANEL[:1].to_pylist()[0] | {"gaps": None}),
    "pandas row": lambda scaler: scaler.transform(PANEL.to_pandas().iloc[0]),
    "dict of columns": lambda scaler: scaler.transform(PANEL.to_pydict()),
    "array": lambda scaler: scaler.transform(to_matrix(PANEL)),
    "array row": lambda scaler: scaler.transform(np.ones(3)),
    "array fit": lambda scaler: ss.fit(to_matrix(PANEL), "rank(over='0')"),
    "missing key": lambda scaler: scaler.transform(PANEL.drop_columns("date")),
    "inverse": lambda scaler: scaler.inverse_transform(PANEL),
    "batches": lambda scaler: list(scaler.batches(PANEL, 10)),
    "StreamScaler": lambda scaler: StreamScaler("rank(over=date)").fit(PANEL.to_pandas()),
    "from_stats": lambda scaler: ss.from_stats(mean=[0], std=[1], method="standard(over=date)"),
}


@pytest.mark.parametrize("call", UNSUPPORTED_CALLS)
def test_unsupported_interface_names_over(scaler, call):
    with pytest.raises(ss.StreamscaleError, match=r"over\b"):
        UNSUPPORTED_CALLS[call](scaler)
