"""The metrics and findings of `Scaler.check`, for each type of source and of scaler."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.support import CORPUS, needs_corpus


@pytest.fixture
def rng():
    return np.random.default_rng(16)


def summarize_findings(drift):
    return {(finding.column, finding.kind) for finding in drift.findings}


def draw_stores(rng, sizes, shifts=None):
    """Return `sizes[key]` normal values per store, with its mean moved by `shifts[key]`."""
    keys = np.repeat(list(sizes), list(sizes.values()))
    means = {"a": 0, "b": 1000, "c": 5000, "d": 70}
    x = [means[key] + (shifts or {}).get(key, 0) for key in keys] + rng.normal(size=len(keys))
    return pl.DataFrame({"store": keys, "x": x})


def test_metrics_match_numpy(rng):
    old = rng.normal(5, 2, 400)
    new = rng.normal(6, 4, 300)
    old[:40] = np.nan
    new[:90] = np.nan
    metrics = ss.fit(old).check(new).columns["0"]
    old = old[40:]
    new = new[90:]
    assert (metrics.count, metrics.missing) == (210, 90)
    assert metrics.outside == pytest.approx(np.mean((new < old.min()) | (new > old.max())))
    assert metrics.shift == pytest.approx((new.mean() - old.mean()) / old.std())
    assert metrics.spread == pytest.approx(new.std() / old.std())
    assert metrics.missing_change == pytest.approx(0.2)


def test_metrics_do_not_depend_on_source_type(rng, write, tmp_path):
    def draw_data(shift):
        x = rng.normal(shift, 1, 3000)
        n = rng.integers(0, 9 + shift, 3000)
        return pl.DataFrame({"x": x, "n": np.where(n == 4, -1, n)})

    scaler = ss.fit(draw_data(0), missing_values={"n": -1})
    new = draw_data(2)
    expected = scaler.check(new)
    assert expected.columns["n"].missing == (new["n"] == -1).sum()
    assert expected.columns["n"].outside == (new["n"] > 8).sum() / (new["n"] >= 0).sum()
    new.write_csv(tmp_path / "new.csv")
    files = [
        write(new.to_arrow(), f"{use_dictionary}.parquet", use_dictionary=use_dictionary)
        for use_dictionary in (True, False)
    ]
    in_memory = [new.lazy(), new.to_arrow(), new.to_pandas(), new.to_numpy()]
    for source in [*files, tmp_path / "new.csv", *in_memory]:
        drift = scaler.check(source)
        assert summarize_findings(drift) == summarize_findings(expected)
        for name, metrics in drift.columns.items():
            assert vars(metrics) == pytest.approx(vars(expected.columns[name]))


def test_result_does_not_depend_on_executor(rng, write, tmp_path):
    def draw_data(sizes):
        return draw_stores(rng, sizes, {"a": len(sizes)}).with_columns(
            w=rng.random(sum(sizes.values()))
        )

    scaler = ss.fit(draw_data({"a": 500, "b": 500}), by="store", weights="w")
    for index in range(30):  # enough files for several tasks
        write(
            draw_data({"a": 20, "b": 20, "cd"[index // 20]: 1}).to_arrow(),
            f"new/{index:02}.parquet",
        )
    expected = scaler.check(tmp_path / "new", threads=1)
    assert (expected.rows, expected.groups.unseen) == (30 * 41, 2)
    assert scaler.check(tmp_path / "new", threads=3) == expected
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert scaler.check(tmp_path / "new", executor=pool) == expected


def test_lazy_frame_is_read_once(rng):
    frame = pl.DataFrame({"x": rng.normal(size=1000)})
    batch_sizes = []

    def record_batch_size(values):
        batch_sizes.append(len(values))
        return values

    lazy = frame.lazy().select(
        pl.col("x").map_batches(record_batch_size, pl.Float64, is_elementwise=True)
    )
    assert not ss.fit(frame).check(lazy)
    assert sum(batch_sizes) == 1000


@pytest.mark.parametrize("method", ["minmax", "max", "maxabs", "robust", "quantile", "power"])
def test_every_method_is_checked_in_original_units(rng, method):
    old = rng.normal(5, 1, 1000)
    new = rng.normal(6, 1, 1000)
    assert ss.fit(old, method=method, clip=True).check(new) == ss.fit(old).check(new)


def test_changed_group_mix_is_measured_but_not_reported(rng):
    scaler = ss.fit(draw_stores(rng, {"a": 2000, "b": 1000, "c": 1000}), by="store")
    drift = scaler.check(draw_stores(rng, {"b": 100, "c": 900}))
    assert not drift
    assert (drift.groups.present, drift.groups.absent) == (2, 1)
    assert drift.groups.mix_change == pytest.approx(0.65)


def test_finding_identifies_small_drifted_group(rng):
    sizes = {"a": 20_000, "b": 200, "c": 20_000}
    old = draw_stores(rng, sizes)
    new = draw_stores(rng, sizes, {"b": 1.5})
    assert not ss.fit(old).check(new)
    findings = ss.fit(old, by="store").check(new).findings
    shift = next(finding for finding in findings if finding.kind == "shift")
    assert (shift.group, shift.value) == ({"store": "b"}, pytest.approx(1.5, abs=0.3))


@pytest.mark.parametrize(("signs", "category"), [([1], "shift"), ([1, -1], "spread")])
def test_small_groups_are_significant_in_combination(rng, signs, category):
    def draw_data(group_size, shift):
        keys = np.repeat(np.arange(2000), group_size)
        x = 100 * keys + rng.normal(size=len(keys)) + shift * np.resize(signs, 2000)[keys]
        return pl.DataFrame({"g": keys, "x": x})

    drift = ss.fit(draw_data(30, 0), by="g").check(draw_data(2, 1.5))
    assert category in {finding.kind for finding in drift.findings if finding.group is None}


def test_unseen_group_is_drift_according_to_on_unseen(rng):
    old = draw_stores(rng, {"a": 900, "b": 900})
    new = draw_stores(rng, {"a": 999, "c": 1})
    (finding,) = ss.fit(old, by="store").check(new).findings
    assert (finding.kind, finding.group, finding.value) == ("unseen", {"store": "c"}, 0.001)

    global_scaler = ss.fit(old, by="store", on_unseen="global")
    drift = global_scaler.check(new)
    assert not drift
    assert drift.groups.unseen_keys == [{"store": "c"}]
    assert summarize_findings(global_scaler.check(draw_stores(rng, {"c": 50, "d": 50}))) == {
        (None, "unseen")
    }
    assert not global_scaler.check(draw_stores(rng, {"a": 900, "c": 100}), max_unseen=0.2)


def test_group_key_may_be_a_partition_and_is_reported_if_absent(rng, write, tmp_path):
    old = draw_stores(rng, {"a": 500, "b": 500})
    scaler = ss.fit(old, by="store")
    write({"x": rng.normal(1000, 1, 500)}, "new/store=b/0.parquet")
    assert not scaler.check(tmp_path / "new")
    assert summarize_findings(scaler.check(old.drop("store"))) == {("store", "absent")}


def test_vector_finding_identifies_position(rng):
    scaler = ss.fit(pl.DataFrame({"v": rng.normal(size=(1000, 64))}), columns="v")
    new = rng.normal(size=(1000, 64))
    new[:, 17] += 0.7
    for source in (pl.DataFrame({"v": new}), new):
        (finding,) = scaler.check(source).findings
        assert (finding.kind, finding.position) == ("shift", 17)


def test_normalized_lists_report_shift_and_null_lists(rng):
    def draw_lists(shift):
        return pa.table({"v": [rng.normal(shift, 1, n) for n in rng.integers(0, 9, 1000)]})

    scaler = ss.fit(draw_lists(0), method="l1", columns="v")
    assert not scaler.check(draw_lists(0))
    assert ("v", "shift") in summarize_findings(scaler.check(draw_lists(1)))
    assert summarize_findings(
        scaler.check(pa.table({"v": pa.nulls(50, draw_lists(0)["v"].type)}))
    ) == {("v", "missing")}

    vectors = list(rng.normal(size=(1000, 16)))
    scaler = ss.fit(pa.table({"v": vectors}), method="l2", columns="v")
    (finding,) = scaler.check(pa.table({"v": vectors[:700] + [None] * 300})).findings
    assert (finding.kind, finding.value) == ("missing", pytest.approx(0.3))


def test_check_uses_training_weight_column(rng):
    def draw_data():
        x = rng.normal(size=4000)
        return pl.DataFrame({"x": x, "w": np.where(x > 0, 9.0, 1.0)})

    scaler = ss.fit(draw_data(), weights="w")
    new = draw_data()
    drift = scaler.check(new)
    assert not drift
    mean, std = scaler.stats.select("mean", "std").row(0)
    expected = (np.average(new["x"], weights=new["w"]) - mean) / std
    assert drift.columns["x"].shift == pytest.approx(expected)
    assert summarize_findings(scaler.check(new.drop("w"))) == {("w", "absent")}
    assert summarize_findings(scaler.check(new.drop("w"), unweighted=True)) == {("x", "shift")}


def test_training_filter_is_not_applied_to_new_data(rng):
    split = np.repeat(["train", "test"], 1000)
    frame = pl.DataFrame({"split": split, "x": rng.normal(size=2000) + 2 * (split == "test")})
    scaler = ss.fit(frame, where="split = 'train'")
    drift = scaler.check(frame)
    assert drift.drifted
    assert drift.rows == 2000
    assert not scaler.check(frame, where=pl.col("split") == "train")
    assert summarize_findings(scaler.check(frame, where="split = 'tset'")) == {(None, "empty")}
    with pytest.raises(ss.ColumnError, match=r"splt.*'split'"):
        scaler.check(frame, where="splt = 'test'")


def test_constant_column_drifts_when_its_value_changes():
    scaler = ss.fit(np.full(100, 0.1))
    assert not scaler.check(np.full(1000, 0.1))
    drift = scaler.check(np.full(100, 0.2))
    assert summarize_findings(drift) == {("0", "outside")}
    assert drift.columns["0"].shift is None


def test_infinities_are_drift_unless_as_frequent_as_in_training(rng):
    def draw_data(infinite):
        return np.r_[rng.normal(size=1000 - infinite), np.full(infinite, -np.inf)]

    assert summarize_findings(ss.fit(draw_data(0)).check(draw_data(1))) == {("0", "infinite")}
    skipping_scaler = ss.fit(draw_data(100), on_inf="skip")
    assert not skipping_scaler.check(draw_data(100))
    assert summarize_findings(skipping_scaler.check(draw_data(400))) == {("0", "infinite")}


def test_overflowing_variance_is_drift_and_valid_json(rng):
    drift = ss.fit(rng.normal(size=1000)).check(rng.normal(size=100) * 1e200)
    assert {("0", "outside"), ("0", "spread")} <= summarize_findings(drift)
    assert json.loads(json.dumps(drift.to_json(), allow_nan=False))["drifted"] is True


def test_json_keys_are_stable(rng):
    scaler = ss.fit(draw_stores(rng, {"a": 50}), by="store")
    document = scaler.check(draw_stores(rng, {"a": 50, "b": 1})).to_json()
    assert " ".join(document) == "drifted rows findings columns groups"
    assert " ".join(document["findings"][0]) == "kind column message value group position"
    assert " ".join(document["columns"]["x"]) == (
        "count missing infinite outside shift spread missing_change shape"
    )
    assert " ".join(document["groups"]) == (
        "present absent unseen unseen_rows unseen_keys mix_change"
    )


def test_absent_retyped_and_empty_columns_are_findings(rng, write):
    old = pl.DataFrame(rng.normal(size=(100, 4)), schema=list("abcd"))
    new = old.drop("a").with_columns(pl.col("b").cast(str), c=None, extra=1)
    scaler = ss.fit(old)
    for source in (new, write(new.to_arrow())):
        assert summarize_findings(scaler.check(source)) == {
            ("a", "absent"),
            ("b", "type"),
            ("c", "missing"),
        }
    assert scaler.check(new).table["drifted"].to_list() == [True, True, True, False]
    assert not scaler.check(new, columns="d")
    assert summarize_findings(scaler.check(new.select("extra"))) == {
        (name, "absent") for name in "abcd"
    }


@pytest.mark.parametrize("by", [None, "store"])
def test_empty_source_is_a_finding(rng, write, by):
    old = draw_stores(rng, {"a": 10})
    scaler = ss.fit(old, by=by)
    for source in (old[:0], write(old[:0].to_arrow())):
        assert summarize_findings(scaler.check(source)) == {(None, "empty")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_spread": 0.5}, "max_spread"),
        ({"max_outside": 5}, "max_outside"),
        ({"max_shift": float("nan")}, "max_shift"),
        ({"max_shfit": 1}, "max_shfit.*max_shift"),
        ({"unweighted": True}, "unweighted"),
        ({"columns": "x"}, "'x'"),
    ],
)
def test_invalid_option_is_named_in_error(options, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(np.arange(9)).check(np.arange(9), **options)


def test_array_of_different_width_is_rejected():
    with pytest.raises(ss.DataError, match=r"\b3\b.*\b2\b"):
        ss.fit(np.eye(2)).check(np.eye(3))


@needs_corpus
def test_weather_data_passes_random_split_and_drifts_in_winter():
    frame = pl.read_parquet(CORPUS / "real/weather_paris_pandas.parquet")
    shuffled = frame.sample(fraction=1, shuffle=True, seed=1)
    scaler = ss.fit(shuffled[2000:])
    assert not scaler.check(shuffled[:2000])
    winter = frame.filter(pl.col("time").dt.month() == 12)
    assert ("temperature_2m", "shift") in summarize_findings(scaler.check(winter))
