"""A fit rejects a source that mixes training data with held-out or scaled data."""

import re

import pytest

import streamscale as ss


@pytest.mark.parametrize(
    ("training_path", "test_path"),
    [
        ("split=train/0.parquet", "split=test/0.parquet"),
        ("train-00000.parquet", "test-00000.parquet"),
        ("X_train.parquet", "X_val.parquet"),
        ("Training/a.parquet", "validation/a.parquet"),
        ("train_test_split/train/a.parquet", "train_test_split/test/a.parquet"),
        ("split=train/mode=train/0.parquet", "split=test/mode=train/0.parquet"),
        ("train/train.parquet", "test/train.parquet"),
        ("train/0.parquet", "more/test/0.parquet"),
    ],
)
def test_directory_or_glob_with_both_splits_is_rejected_unless_both_are_listed(
    write, tmp_path, training_path, test_path
):
    paths = [
        write({"x": [0, 5]}, f"data/{training_path}"),
        write({"x": [1, 5]}, f"data/{test_path}"),
    ]
    for source in (tmp_path / "data", tmp_path / "data" / "**" / "*.parquet"):
        with pytest.raises(ss.DataError, match=re.escape(test_path)):
            ss.fit(source)
    assert ss.fit(paths).rows == 4


def test_substring_of_word_is_not_a_split_name(write, tmp_path):
    for name in ("train/latest.parquet", "train/val=3/contest.parquet", "restraint.parquet"):
        write({"x": [1, 5]}, f"data/{name}")
    assert ss.fit(tmp_path / "data").rows == 6


def test_partition_filter_fits_on_training_split_and_scales_all_rows(write, tmp_path):
    write({"x": [1, 3]}, "data/split=train/0.parquet")
    write({"x": [100]}, "data/split=test/0.parquet")
    scaler = ss.scale(tmp_path / "data", tmp_path / "out", where="split = 'train'")
    assert scaler.scan(tmp_path / "data").collect().rows() == [
        (98, "test"),
        (-1, "train"),
        (1, "train"),
    ]
    assert (tmp_path / "out" / "split=test" / "0.parquet").exists()


def test_where_must_exclude_all_rows_of_one_split(write, tmp_path):
    write({"x": [1, 3]}, "data/split=train/0.parquet")
    write({"x": [100, -1]}, "data/split=test/0.parquet")
    with pytest.raises(ss.DataError, match=r"split=test.*where="):
        ss.fit(tmp_path / "data", where="x >= 0")
    assert ss.fit(tmp_path / "data", where="x BETWEEN 0 AND 50").rows == 2


def test_held_out_name_in_another_partition_key_is_ignored(write, tmp_path):
    for env in ("dev", "prod"):
        write({"x": [1, 3]}, f"data/split=train/env={env}/0.parquet")
    assert ss.fit(tmp_path / "data").rows == 4


def test_scaled_files_cannot_be_mixed_with_raw_files(write, tmp_path):
    scaler = ss.fit(write({"x": [1, 3]}, "data/raw.parquet"))
    scaled = tmp_path / "data" / "scaled.parquet"
    other = tmp_path / "other.parquet"
    scaler.transform_files(tmp_path / "data" / "raw.parquet", scaled)
    scaler.transform_files(write({"x": [2, 7]}), other)
    with pytest.raises(ss.DataError, match=r"'x'.*raw\.parquet.*scaled\.parquet"):
        ss.fit(tmp_path / "data")
    with pytest.raises(ss.DataError, match=r"'x'.*scaled\.parquet"):
        scaler.update(scaled)
    assert ss.fit(scaled).update(other).rows == 4
