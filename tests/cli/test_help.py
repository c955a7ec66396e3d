"""The headings, defaults and examples of `--help`."""

import re
import shlex
import shutil

import pytest

import streamscale as ss
from streamscale.cli import command_group, run
from tests.support import ROOT

COMMAND_NAMES = list(command_group.commands)


@pytest.fixture
def read_help(capsys):
    """Return a function that returns the sections of a command's help, by heading."""

    def read_sections(command_name):
        assert run([*command_name.split(), "--help"]) == 0
        _, *parts = re.split(r"^(\w[\w ]*):\n", capsys.readouterr().out, flags=re.MULTILINE)
        return dict(zip(parts[::2], parts[1::2], strict=True))

    return read_sections


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sales").mkdir()
    shutil.copy(ROOT / "data/train.parquet", "train.parquet")
    shutil.copy(ROOT / "data/test.parquet", "new.parquet")
    shutil.copy("new.parquet", "sales")
    scaler = ss.fit("train.parquet")
    scaler.save("scaler.json")
    scaler.save("january.json")
    ss.fit("new.parquet").save("february.json")
    return scaler


@pytest.mark.parametrize("command_name", ["", *COMMAND_NAMES])
def test_help_ends_with_examples_that_run(read_help, example_files, command_name):
    heading, text = read_help(command_name).popitem()
    assert heading == "Examples"
    assert f"streamscale {command_name}" in text
    if command_name == "inverse":
        example_files.transform_files("new.parquet", "scaled.parquet")
    for line in text.splitlines():
        assert len(line) <= 80
        if line != "  streamscale compile":  # test_compiling.py runs it
            assert run(shlex.split(line)[1:]) == 0, line


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_only_general_flags_lack_a_heading(read_help, command_name):
    sections = read_help(command_name)
    text = sections.get("Other options") or sections["Options"]
    assert set(re.findall(r"--[\w-]+", text)) <= {"--dry-run", "--json", "--help"}


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("Output", "The scaler file to write. [default: OUT.scaler.json]"),
        ("Method", "the sample standard deviation. [default: 0]"),
        ("Rows and groups", "not in the training data. [default: error]"),
        ("CSV input", "Whether a CSV file has a header. [default: detected]"),
        ("Execution", "The number of threads. [default: all usable CPUs]"),
    ],
)
def test_flag_shows_its_default_under_its_heading(read_help, heading, expected):
    assert expected in " ".join(read_help("scale")[heading].split())


def test_command_summaries_are_not_truncated(read_help):
    lines = read_help("")["Commands"].strip().splitlines()
    assert [line.split()[0] for line in lines] == COMMAND_NAMES
    assert [line for line in lines if line.endswith("...")] == []
