"""The option `quantiles`, `to_stats`, and the statistics files of LeRobot, openpi and NumPy."""

import json
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streamscale as ss
from streamscale.cli import run
from streamscale.tuning import override_tuning

RNG = np.random.default_rng(0)
ACTIONS = RNG.normal(size=(3000, 3)) * [1, 50, 0] + [0, 0, 7]
FRAME = pl.DataFrame(
    {
        "action": ACTIONS,
        "reward": RNG.lognormal(size=3000),
        "done": (RNG.random(3000) < 0.3).astype(int),
        "robot": RNG.choice(["a", "b", "c"], 3000),
    }
)
COLUMNS = ["action", "reward"]
PROBABILITIES = {"q01": 0.01, "q50": 0.5, "q99": 0.99}
IMAGE_ENTRY = {
    "mean": [[[0.4]], [[0.5]], [[0.6]]],
    "std": [[[0.1]], [[0.2]], [[0.4]]],
    "count": [9],
}


def fit_with_quantiles(source=FRAME, method=None, **options):
    return ss.fit(source, method, columns=COLUMNS, quantiles=PROBABILITIES.values(), **options)


def assert_stats_match_numpy(stats, frame=FRAME):
    assert list(stats) == COLUMNS
    for name, statistics in stats.items():
        matrix = frame[name].to_numpy().reshape(len(frame), -1)
        assert_array_equal(statistics["count"], len(frame))
        for key in ("min", "max", "mean", "std"):
            assert_allclose(statistics[key], getattr(matrix, key)(axis=0), atol=1e-12)
        for key, probability in PROBABILITIES.items():
            assert_array_equal(statistics[key], np.quantile(matrix, probability, axis=0))


@pytest.mark.parametrize(
    "method",
    ["standard", "none", "asinh | robust", "percentile(1, 99)", "quantile", {"action": "l2"}],
    ids=str,
)
def test_quantiles_describe_original_values_and_leave_transform_unchanged(method, write):
    path = write(FRAME.to_arrow(), row_group_size=700)
    scaler = fit_with_quantiles(path, method)
    plain_scaler = ss.fit(path, method, columns=COLUMNS)
    assert scaler.transform(FRAME).equals(plain_scaler.transform(FRAME))
    assert hash(scaler) == hash(plain_scaler)
    if method == {"action": "l2"}:  # the items of normalized lists are pooled
        assert scaler.to_stats()["action"]["q01"] == np.quantile(ACTIONS, 0.01)
    else:
        assert_stats_match_numpy(scaler.to_stats())


def test_quantiles_skip_missing_values_sentinels_and_infinities():
    values = np.r_[np.arange(101.0), np.nan, -999, -np.inf, np.inf]
    scaler = ss.fit(values, "fill(0) | standard", quantiles=0.1, missing_values=-999, on_inf="skip")
    assert scaler.stats["q10"].item() == 10


def test_binary_columns_and_wide_arrays_have_quantiles():
    assert ss.fit(FRAME.drop("action"), quantiles=[0.5, 0.9]).stats["q90"][-1] == 1
    matrix = RNG.normal(size=(50, 600))
    scaler = pickle.loads(pickle.dumps(ss.fit(matrix, quantiles=0.25)))
    assert_array_equal(scaler.stats["q25"], np.quantile(matrix, 0.25, axis=0))


def test_quantile_names_are_unique():
    scaler = ss.fit(ACTIONS, quantiles=[1, 0.999, 0.1, 0.1 + 0.2, 0.05, 0.005, 0, 0.1])
    names = ["q00", "q005", "q05", "q10", "q30", "q999", "q100"]
    assert scaler.stats.columns[-9:-2] == names


@pytest.mark.parametrize("method", ["standard", "percentile(1, 99)"])
def test_group_quantiles_match_numpy_after_save_and_load(method, tmp_path):
    fit_with_quantiles(method=method, by="robot").save(tmp_path / "scaler.json")
    scaler = ss.load(tmp_path / "scaler.json")
    assert_stats_match_numpy(scaler.to_stats())
    plain_scaler = ss.fit(FRAME, method, columns=COLUMNS, by="robot")
    assert scaler.transform(FRAME).equals(plain_scaler.transform(FRAME))
    for (robot,), rows in FRAME.group_by("robot"):
        actual = scaler.group_stats.filter(robot=robot)["q99"]
        matrix = np.c_[rows["action"].to_numpy(), rows["reward"]]
        assert_array_equal(actual, np.quantile(matrix, 0.99, axis=0))


def test_episode_files_give_same_scaler_on_threads_and_processes(write, tmp_path):
    for index, episode in enumerate(FRAME.iter_slices(50)):
        write(episode.to_arrow(), f"episodes/{index:03}.parquet")
    scaler = fit_with_quantiles(tmp_path / "episodes", threads=1)
    assert_stats_match_numpy(scaler.to_stats())
    with ProcessPoolExecutor(1) as executor:
        assert fit_with_quantiles(tmp_path / "episodes", executor=executor) == scaler
    with override_tuning(min_fit_task_bytes=1, fit_task_cost_factor=0.01):
        assert_stats_match_numpy(fit_with_quantiles(tmp_path / "episodes", threads=2).to_stats())


@pytest.mark.parametrize(
    "options",
    [
        {"quantiles": [1, 99]},
        {"quantiles": "low"},
        {"quantiles": [0.5, 0.5 + 1e-12]},
        {"quantiles": 0.5, "weights": "reward"},
    ],
    ids=str,
)
def test_invalid_quantiles_are_rejected(options):
    with pytest.raises(ss.OptionError, match="quantiles"):
        ss.fit(FRAME, **options)


def test_update_and_merge_reject_quantiles():
    scaler = fit_with_quantiles()
    with pytest.raises(ss.OptionError, match="quantiles"):
        scaler.update(FRAME)
    with pytest.raises(ss.OptionError, match="quantiles"):
        ss.merge(ss.fit(FRAME, columns=COLUMNS), scaler)


def test_command_shows_and_exports_quantiles(write, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(FRAME.to_arrow())
    fit_command = "fit in.parquet -o s.json --columns action,reward --quantiles 0.01,0.5,0.99"
    assert run(fit_command.split()) == 0
    capsys.readouterr()
    assert run(["show", "s.json"]) == 0
    assert ["action[2]", "7", "7", "7"] in map(str.split, capsys.readouterr().out.splitlines())
    assert run(["show", "s.json", "--json"]) == 0
    shown_column = json.loads(capsys.readouterr().out)["columns"][0]
    assert shown_column["q50"] == np.quantile(ACTIONS, 0.5, axis=0).tolist()

    (tmp_path / "out").mkdir()
    for target in ("lerobot", "openpi", "npz"):
        assert run(["export", "s.json", "--to", target, "-o", "out"]) == 0
    lerobot = json.loads((tmp_path / "out/meta/stats.json").read_text())
    assert_stats_match_numpy(lerobot)
    assert lerobot["action"]["count"] == [3000]
    assert np.shape(lerobot["reward"]["mean"]) == (1,)
    assert_stats_match_numpy(
        json.loads((tmp_path / "out/norm_stats.json").read_text())["norm_stats"]
    )
    with np.load(tmp_path / "out/stats.npz") as arrays:
        assert arrays["action/q99"].tolist() == lerobot["action"]["q99"]

    assert run(["export", "s.json", "--to=openpi", "-o", "new.json", "--as=actions=action"]) == 0
    assert list(json.loads((tmp_path / "new.json").read_text())["norm_stats"]) == ["actions"]
    assert run(["export", "s.json", "--to", "npz", "-o", "other.npz", "--inverse"]) == 2
    assert run(["export", "s.json", "--to", "npz"]) == 2
    assert run(["export", "s.json", "--to", "npz", "-o", ".", "--overwrite"]) == 0
    assert ss.load("s.json").columns == COLUMNS


def test_lerobot_export_keeps_other_entries_and_requires_overwrite(tmp_path):
    path = tmp_path / "stats.json"
    old_text = json.dumps({"camera": IMAGE_ENTRY, "action": {"q10": [0, 0, 0]}})
    path.write_text(old_text)
    with pytest.raises(ss.ExistsError):
        fit_with_quantiles().save_stats(path, "lerobot")
    assert path.read_text() == old_text
    fit_with_quantiles().save_stats(path, "lerobot", overwrite=True)
    entries = json.loads(path.read_text())
    assert entries.pop("camera") == IMAGE_ENTRY
    assert "q10" not in entries["action"]
    assert_stats_match_numpy(entries)


def test_invalid_exports_are_rejected(tmp_path):
    scaler = fit_with_quantiles()
    with pytest.raises(ss.OptionError, match="format"):
        scaler.save_stats(tmp_path / "out", "yaml")
    with pytest.raises(ss.DataError, match="'a/b'"):
        scaler.save_stats(tmp_path / "out", "lerobot", columns={"a/b": "action"})
    with pytest.raises(ss.DataError, match="std"):
        ss.fit(np.array([-1e200, 1e200]), "maxabs").save_stats(tmp_path / "out", "openpi")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format_name", ["lerobot", "openpi", "npz", None])
@pytest.mark.parametrize(
    "method", ["standard", "minmax(-1, 1)", "fill(median) | percentile(1, 99)"]
)
def test_imported_statistics_transform_like_fit(format_name, method, tmp_path):
    scaler = fit_with_quantiles(method=method)
    if format_name:
        scaler.save_stats(tmp_path, format_name)
    imported = ss.from_stats(tmp_path if format_name else scaler.to_stats(), method=method)
    imported = pickle.loads(pickle.dumps(imported))
    scaled = imported.transform(FRAME)
    assert scaled.equals(scaler.transform(FRAME))
    predictions = scaled.with_columns(action=np.full((3000, 3), 99.0))
    restored = imported.inverse_transform(predictions, clip=True)
    assert_array_equal(restored["action"][0], ACTIONS.max(axis=0))


def test_import_skips_lerobot_indices_and_images_unless_named():
    entry = {"mean": [1], "std": [2], "q01": None, "count": [9]}
    stats = {"reward": entry, "episode_index": entry, "timestamp": entry, "camera": IMAGE_ENTRY}
    scaler = ss.from_stats(stats)
    assert (scaler.columns, len(scaler.left)) == (["reward"], 3)
    pixels = ss.from_stats(stats, columns="camera").transform({"camera": [0.5, 0.5, 0.2]})
    assert_allclose(pixels["camera"], [1, 0, -1])


def test_one_element_lists_describe_scalars_and_lists():
    scaler = pickle.loads(pickle.dumps(ss.from_stats(q01={"x": [10]}, q99={"x": [30]})))
    assert scaler.transform(pl.DataFrame({"x": [10, 25]}))["x"].to_list() == [-1, 0.5]
    assert scaler.transform(pl.DataFrame({"x": [[10], [25]]}))["x"].to_list() == [[-1], [0.5]]


@pytest.mark.parametrize(
    ("arguments", "error_class", "pattern"),
    [
        ({"q01": 2, "q99": 1}, ss.DataError, "q01.*q99"),
        ({"q01": 1, "q99": 2, "method": "percentile(5, 99)"}, ss.OptionError, "q05"),
        ({"q01": 1, "q99": 2, "method": "mad"}, ss.OptionError, "mad"),
        ({"stats": {"x": IMAGE_ENTRY}, "mean": 1}, ss.OptionError, "stats.*mean"),
        ({"stats": {"x": 1}}, ss.OptionError, "stats"),
        ({"stats": {"x": {"mean": "one"}}}, ss.DataError, "mean.*'x'"),
        ({"stats": {"x": {"mean": 1, "std": 1}}, "columns": "y"}, ss.ColumnError, "'y'"),
        (
            {"stats": {"x": {"mean": 1, "std": 1}}, "method": "log | standard"},
            ss.OptionError,
            "log",
        ),
    ],
    ids=str,
)
def test_invalid_imports_are_rejected(arguments, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        ss.from_stats(**arguments)


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"x": 1}', b"PK\x03\x04", b"\xff\xfe\x00"])
def test_other_files_are_rejected(content, tmp_path):
    (tmp_path / "stats.json").write_bytes(content)
    with pytest.raises(ss.FormatError, match=r"stats\.json"):
        ss.from_stats(tmp_path / "stats.json")
