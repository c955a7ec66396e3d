import os
import shutil
from pathlib import Path

import polars as pl
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from tests.storage.faults import read_tree


@pytest.fixture(autouse=True)
def directory_tree(tmp_path, write, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/a", "data/sub/b", "far/k=1/c", ".old.streamscale/earlier/d"):
        write({"x": [1.0, len(name)]}, f"{name}.parquet")
    os.symlink("data", "alias")
    os.symlink("data/a.parquet", "soft.parquet")
    os.link("data/a.parquet", "hard.parquet")
    os.mkdir("links")
    os.symlink("../far", "links/far")
    os.mkdir("picked")
    os.symlink("../data/a.parquet", "picked/a.parquet")


@pytest.mark.parametrize(
    "command",
    [
        "scale data -o data",
        "scale data -o data/out",
        "scale data -o data/sub/../out",
        "scale data/sub -o data",
        "scale data -o .",
        "scale data/a.parquet -o data/a.parquet",
        "scale data/a.parquet -o data/a.parquet/out",
        "scale data/a.parquet -o soft.parquet",
        "scale soft.parquet -o data/a.parquet",
        "scale data/a.parquet -o hard.parquet",
        "scale alias -o data/out",
        "scale data -o alias/out",
        "scale picked -o data",
        "scale picked/a.parquet -o picked",
        "scale links -o far",
        "scale links -o far/out",
        "scale links/* -o far/out",
        "scale data/* -o data/out",
        "scale data/**/*.parquet -o data/out",
        "scale data/**/b.parquet -o alias/out",
        "scale data/*.parquet -o data",
        "scale far data -o data/out",
        "scale .old.streamscale/earlier -o old",
        "scale data -o out --save data/a.parquet",
        "scale data -o out --save data/scaler.json",
        "fit data/*.parquet -o soft.parquet",
        "fit data -o data/scaler.json",
    ],
)
def test_output_overlapping_input_is_rejected(command, tmp_path, capsys):
    before = read_tree(tmp_path)
    assert run([*command.split(), "--overwrite"]) == 2
    assert "an input is never written to" in capsys.readouterr().err
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize(
    "command",
    [
        "scale data -o data_scaled",
        "scale data -o dat",
        "scale data/sub -o data/out",
        "scale data/a.parquet -o data/a_scaled.parquet",
        "scale data/a.parquet data/sub -o data/out",
        "scale data/*.parquet -o data/out",
        "scale data/*/*.parquet -o data/out",
        "scale data/s* -o data/out",
        "scale hard* -o out",
        "scale picked -o data/out",
        "scale links -o out",
        "scale data -o alias/../out",
        "scale data/**/*.parquet -o out --save data/scaler.json",
        "fit data/**/*.parquet -o data/scaler.json",
    ],
)
def test_disjoint_output_is_accepted_and_repeatable(command, tmp_path):
    assert run(command.split()) == 0
    first = read_tree(tmp_path)
    assert run([*command.split(), "--overwrite"]) == 0
    assert read_tree(tmp_path) == first


@pytest.mark.parametrize("scan", [pl.scan_parquet, ds.dataset])
def test_file_read_by_query_is_protected(scan):
    with pytest.raises(ss.OptionError, match="never written to"):
        ss.scale(scan("data/a.parquet"), "soft.parquet", overwrite=True)


@pytest.mark.parametrize("save", ["out", "out/scaler.json"])
def test_scaler_inside_output_is_rejected(save):
    with pytest.raises(ss.OptionError, match="outside the output"):
        ss.scale("data", "out", save=save)


@pytest.mark.parametrize("name", ["out", "out.scaler.json"])
def test_existing_file_requires_overwrite(name):
    Path(name).write_text("mine")
    with pytest.raises(ss.ExistsError, match="overwrite=True"):
        ss.scale("data", "out")
    assert Path(name).read_text() == "mine"
    ss.scale("data", "out", overwrite=True)
    assert pq.read_table("out").num_rows == ss.load("out.scaler.json").stats["count"][0] == 4


def test_empty_directory_does_not_require_overwrite():
    os.mkdir("out")
    ss.scale("data", "out")
    assert sorted(os.listdir("out")) == ["_SUCCESS", "a.parquet", "sub"]


def test_overwrite_removes_all_previous_files():
    ss.scale("data", "out")
    ss.scale("far", "out", overwrite=True)
    assert sorted(read_tree(Path("out"))) == ["_SUCCESS", "k=1", "k=1/c.parquet"]
    ss.scale("data/a.parquet", "out", overwrite=True)
    assert os.path.isfile("out")


def add_another_output():
    ss.scale("far", "other")
    shutil.copytree("other/k=1", "out/k=1")


@pytest.mark.parametrize(
    "add_foreign_file",
    [
        lambda: Path("out/notes.txt").write_text("mine"),
        lambda: Path("out/sub/.hidden").touch(),
        lambda: Path("out/_SUCCESS").write_text("mine"),
        lambda: os.mkdir("out/empty"),
        lambda: os.symlink("../far", "out/link"),
        lambda: os.symlink("nowhere", "out/link"),
        lambda: shutil.copy("out/a.parquet", "out/copy.parquet"),
        lambda: shutil.copy("data/a.parquet", "out/a.parquet"),
        add_another_output,
    ],
)
def test_overwrite_preserves_output_with_foreign_files(add_foreign_file, tmp_path):
    ss.scale("data", "out")
    add_foreign_file()
    before = read_tree(tmp_path)
    with pytest.raises(ss.ExistsError, match="did not put there"):
        ss.scale("data", "out", "minmax", overwrite=True)
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("command", ["scale data -o far", "fit data -o far"])
def test_overwrite_preserves_foreign_directory(command, tmp_path):
    before = read_tree(tmp_path)
    assert run([*command.split(), "--overwrite"]) == 1
    assert read_tree(tmp_path) == before


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_overwrite_preserves_special_file():
    os.mkfifo("out")
    with pytest.raises(ss.ExistsError, match="special file"):
        ss.scale("data", "out", overwrite=True)


def test_output_symlink_is_preserved():
    os.symlink("target", "out")
    ss.scale("data", "out")
    ss.scale("far", "out", overwrite=True)
    assert os.readlink("out") == "target"
    assert os.path.isfile("target/k=1/c.parquet")


@pytest.mark.parametrize("fault", ["text", "truncated", "scaled"])
@pytest.mark.parametrize("command", ["scale", "transform s.json"])
def test_last_file_is_validated_before_locking(command, fault, write, monkeypatch, capsys):
    ss.scale("data/a.parquet", "scaled.parquet", save="s.json")
    last = write({"x": ["one"]}, "data/z.parquet")
    if fault == "truncated":
        last.write_bytes(last.read_bytes()[:-3])
    elif fault == "scaled":
        shutil.copy("scaled.parquet", last)
    monkeypatch.delattr("streamscale.output.transaction.OutputTransaction.lock_and_recover")
    assert run([*command.split(), "data", "-o", "out"]) == 1
    assert "z.parquet" in capsys.readouterr().err
