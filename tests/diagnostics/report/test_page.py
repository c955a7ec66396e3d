"""The report's histograms, warnings and markup, and the notebook table."""

import re
from concurrent.futures import ProcessPoolExecutor
from html.parser import HTMLParser
from multiprocessing import get_context

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.diagnostics.comparison_data import open_comparison_data
from streamscale.diagnostics.report.histograms import (
    compute_source_histograms,
    estimate_training_histograms,
)
from streamscale.options.read import ReadOptions
from tests.diagnostics.drift.scalers import remove_sketches
from tests.support import CORPUS, needs_corpus


class ParsedHtml(HTMLParser):
    """The tag names and text nodes of a page, and the warning categories of each column."""

    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.warnings = {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if ("scope", "row") in attributes:
            self._name_index = len(self.texts)
        if tag == "tr" and (category := dict(attributes).get("data-kind")):
            self.warnings.setdefault(self.texts[self._name_index], set()).add(category)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def rng():
    return np.random.default_rng(26)


@pytest.fixture
def render_page(tmp_path):
    def render_page(scaler, source=None, **options):
        scaler.report(tmp_path / "page.html", source, overwrite=True, **options)
        return ParsedHtml((tmp_path / "page.html").read_text("utf-8"))

    return render_page


def compute_histograms(scaler, source):
    with open_comparison_data(scaler._model, source, ReadOptions()) as data:
        return compute_source_histograms(data).by_column


@pytest.mark.parametrize(
    "options",
    [
        *({"method": name} for name in ("standard", "minmax", "robust", "quantile", "power")),
        {"by": "g"},
        {"winsorize": (0.05, 0.95)},
    ],
    ids=str,
)
def test_histograms_match_numpy_before_and_after_scaling(rng, write, options):
    def draw_frame(spread):
        keys = rng.integers(0, 3, 3000)
        x = rng.lognormal(keys, spread)
        return pl.DataFrame({"g": keys, "x": np.r_[x, x[:500], np.nan][-3000:]})

    scaler = ss.fit(draw_frame(0.5), columns="x", **options)
    new = draw_frame(0.8)
    pair = compute_histograms(scaler, write(new.to_arrow()))["x"]
    for histogram, frame in zip(pair, (new, scaler.transform(new)), strict=True):
        x = frame["x"].drop_nans().to_numpy()
        bounds = (histogram.low, histogram.high)
        assert histogram.counts.tolist() == np.histogram(x, 40, bounds)[0].tolist()
        assert (histogram.below_count, histogram.above_count) == (
            (x < bounds[0]).sum(),
            (x > bounds[1]).sum(),
        )
    assert pair[0].above_count > 0


def test_integers_get_one_bin_per_value_without_sentinels(rng, write):
    values = rng.integers(3, 10, 1000)
    path = write({"n": np.r_[values, 99]})
    for histogram in compute_histograms(ss.fit(path, missing_values=99), path)["n"]:
        assert histogram.counts.tolist() == np.bincount(values - 3).tolist()
        assert histogram.total_count == 1000


@pytest.mark.parametrize("method", ["standard", "l1", "l2"])
def test_vector_histogram_spans_scaled_values(rng, method):
    frame = pl.DataFrame({"v": rng.normal(np.arange(50), 9, (300, 50))})
    scaler = ss.fit(frame, columns="v", method=method)
    scaled = scaler.transform(frame)["v"].to_numpy()
    after = compute_histograms(scaler, frame)["v"][1]
    assert (after.low, after.high) == pytest.approx((scaled.min(), scaled.max()), abs=1e-4)
    assert after.counts.sum() == scaled.size


def test_extreme_constant_and_infinite_values_are_drawn(render_page):
    frame = pl.DataFrame(
        {"huge": [-1.7e308, 0, 1.7e308], "tiny": [0.0, 5e-324, 0], "same": [2.0, 2, np.inf]}
    )
    scaler = ss.fit(frame, method="maxabs", on_inf="skip")
    drawn = compute_histograms(scaler, frame)
    assert np.flatnonzero(drawn["huge"][0].counts).tolist() == [0, 20, 39]
    assert [histogram.total_count for pair in drawn.values() for histogram in pair] == [3] * 6
    assert render_page(scaler, frame).warnings["same"] == {"constant", "infinite"}


@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize("prepare_scaler", [lambda scaler: scaler, remove_sketches])
def test_warnings_are_reported_only_for_affected_columns(
    rng, render_page, with_source, prepare_scaler
):
    n = 5000
    frame = pl.DataFrame(
        {
            "flat": np.full(n, 7),
            "sparse": np.where(rng.random(n) < 0.8, np.nan, rng.random(n)),
            "income": np.r_[rng.normal(size=n - 1), 1e6],
            "row": rng.permutation(n),
            "customerId": rng.integers(0, 10**6, n),
            "depth": np.where(rng.random(n) < 0.05, -9999, rng.normal(50, 5, n)),
            "gust": np.where(rng.random(n) < 0.3, 999.9, rng.gamma(3, 3, n)).astype("float32"),
            "normal": rng.normal(size=n),
            "humid": rng.integers(0, 1000, n),
            "rare": (np.arange(n) < 2).astype(int),
            "rating": rng.choice([1, 1.5, 2, 2.5], n),
            "visits": rng.poisson(0.5, n),
        }
    )
    assert render_page(
        prepare_scaler(ss.fit(frame, columns="*")), frame if with_source else None
    ).warnings == {
        "flat": {"constant"},
        "sparse": {"mostly missing"},
        "income": {"squeezed by outliers"},
        "row": {"identifier"},
        "customerId": {"identifier"},
        "depth": {"sentinel"},
        "gust": {"sentinel"},
    }


def test_suggested_options_remove_warning(rng, render_page):
    x = np.r_[rng.normal(size=5000), 1e6]
    assert render_page(ss.fit(x), x).warnings
    for options in ({"method": "quantile"}, {"winsorize": (0.01, 0.99)}, {"missing_values": 1e6}):
        assert not render_page(ss.fit(x, **options), x).warnings


@pytest.mark.parametrize("method", ["standard", "fill(0) | log1p | standard", "quantile", "none"])
def test_estimated_histograms_match_exact_ones(rng, method):
    x = np.where(rng.random(50_000) < 0.2, np.nan, rng.gamma(4, size=50_000))
    frame = pl.DataFrame(
        {"x": x, "n": rng.poisson(3, len(x)), "half": rng.integers(0, 4, len(x)) / 2}
    )
    scaler = ss.fit(frame, method)
    exact = compute_histograms(scaler, frame)
    for name, pair in estimate_training_histograms(scaler._model).by_column.items():
        for drawn, exact_histogram in zip(pair, exact[name], strict=True):
            assert drawn.counts / drawn.total_count == pytest.approx(
                exact_histogram.counts / exact_histogram.total_count, abs=0.04
            )


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    "method",
    [
        *("fill(-50) | standard", "clip(low=2) | log | minmax", "clip(high=3) | standard", "l1"),
        *("l2 | standard", "fill(mean) | l2", "affine(1, -2)", "none", "quantile(normal)", "power"),
    ],
)
def test_scaled_histogram_of_pipeline_matches_transform(rng, write, render_page, method, by):
    table = {name: pa.array(rng.gamma(3, size=999), mask=rng.random(999) < 0.1) for name in "xy"}
    path = write(table | {"g": rng.integers(0, 3, 999)})
    scaler = ss.fit(path, method, columns=["x", "y"], by=by)
    scaled = scaler.transform(pl.read_parquet(path))["x"].drop_nulls().to_numpy()
    after = compute_histograms(scaler, path)["x"][1]
    assert (after.counts.sum(), after.total_count) == (len(scaled), len(scaled))
    assert (after.low, after.high) == pytest.approx((scaled.min(), scaled.max()), abs=0.02)
    centers = np.linspace(after.low, after.high, 2 * len(after.counts) + 1)[1::2]
    assert np.average(centers, weights=after.counts) == pytest.approx(
        scaled.mean(), abs=np.ptp(scaled) / 40
    )
    assert "svg" in render_page(scaler).tags


def test_values_outside_log_domain_count_as_below_range(render_page):
    scaler = ss.fit(np.arange(1.0, 9), "log | standard")
    new = np.array([-1.0, 0, 2, 3])
    assert [(h.below_count, h.total_count) for h in compute_histograms(scaler, new)["0"]] == [
        (2, 4),
        (2, 4),
    ]
    assert render_page(scaler, new).texts.count("50% outside") == 2


def test_formula_is_shown_only_if_statistics_do_not_imply_it(render_page):
    methods = {"0": "standard", "1": "minmax(-1, 1)", "2": "log | standard"}
    texts = render_page(ss.fit(np.array([[2.0] * 3, [4] * 3, [12] * 3]), methods)).texts
    assert [text for text in texts if text.startswith("(x")] == ["(x − 7) / 5"]


def test_page_without_sketches_shows_statistics_and_no_histograms(render_page):
    parsed = render_page(remove_sketches(ss.fit(np.array([1000, 1500, 2000, 2500]))))
    assert {"1,750", "559", "scaler.report(output, source)"} <= {*parsed.texts}
    assert "svg" not in parsed.tags


def test_absent_columns_and_unseen_groups_are_reported(render_page):
    old = pl.DataFrame({"g": ["a", "a"], "x": [1, 2], "y": [3, 4]})
    scaler = ss.fit(old, by="g")
    new = old.drop("y").with_columns(g=pl.lit("b"))
    text = " ".join(render_page(scaler, new).texts)
    assert "absent in the source" in text
    assert "1 group that training lacked" in text
    assert "The source lacks 'g'" in " ".join(render_page(scaler, old.drop("g")).texts)
    assert render_page(scaler, old, where="x > 5").texts.count("no values") == 4
    assert render_page(scaler, old.select("g")).texts.count("absent in the source") == 2


def test_page_does_not_depend_on_executor(rng, write, tmp_path):
    for index in range(30):
        write({"g": rng.integers(0, 3, 50), "x": rng.normal(size=50)}, f"in/{index}.parquet")
    scaler = ss.fit(tmp_path / "in", by="g")
    scaler.report(tmp_path / "a.html", tmp_path / "in", threads=1)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        scaler.report(tmp_path / "b.html", tmp_path / "in", executor=pool)
    text = (tmp_path / "a.html").read_text("utf-8")
    assert text == (tmp_path / "b.html").read_text("utf-8")
    assert "Histograms show 1,500 rows" in text
    assert not re.search(r"src=|href=|url\(|@import|https?:", text)


def test_report_overwrites_neither_input_nor_existing_page(write, tmp_path):
    path = write({"x": [1, 2]})
    output = tmp_path / "page.html"
    scaler = ss.fit(path)
    before = path.read_bytes()
    with pytest.raises(ss.OptionError, match=r"in\.parquet"):
        scaler.report(path, path, overwrite=True)
    output.write_text("existing")
    for source in (None, path):
        with pytest.raises(ss.ExistsError):
            scaler.report(output, source)
    assert (path.read_bytes(), output.read_text()) == (before, "existing")


def test_notebook_table_is_truncated_and_escaped(rng):
    names = ["<b>x</b>", *map(str, range(99))]
    table = pa.table([[1000, 1500, 2000, 2500]] * 100 + [list("abcd")], [*names, "<i>"])
    parsed = ParsedHtml(ss.fit(table)._repr_html_())
    assert {"<b>x</b>", "1,750", "and 70 more columns; see .stats"} <= {*parsed.texts}
    assert parsed.tags.isdisjoint({"b", "i", "script", "style"})


def test_vector_statistics_pool_positions(rng):
    values = rng.normal([0, 30, 90], 1, (100, 3))
    texts = ParsedHtml(ss.fit(pl.DataFrame({"v": values}), columns="v")._repr_html_()).texts
    assert {"300", f"{values.mean():.4g}", f"{values.std():.4g}"} <= {*texts}


@needs_corpus
def test_air_quality_sentinel_is_reported_in_every_column(render_page):
    path = CORPUS / "csv/AirQualityUCI.csv"
    scaler = ss.fit(path)
    assert render_page(scaler, path).warnings == {name: {"sentinel"} for name in scaler.columns}
