import json
import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.cli import run
from tests.support import COMMAND


@pytest.fixture
def run_command(write, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line beside two small files.

    The function returns the exit status, standard output and standard error.
    """
    write(
        {"size": [1000, 2000], "a,b": [5, 5], "price": [-200, 8], "town": ["x", "y"]},
        "train.parquet",
    )
    write({"size": [3000], "a,b": [5], "price": [8], "town": ["z"]}, "test.parquet")
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        status = run(line.split())
        return status, *capsys.readouterr()

    return run_command


def test_scale_prints_summary_and_saves_scaler(run_command):
    status, out, _ = run_command("scale train.parquet -o out.parquet --exclude price")
    lines = [line.split() for line in out.splitlines()]
    assert status == 0
    assert out.startswith("Scaled 2 columns of 2 rows into ")
    assert ["size", "standard", "2", "0", "1,000", "2,000", "1,500", "500"] in lines
    assert ["a,b", "standard", "2", "0", "5", "5", "5", "0", "constant"] in lines
    assert lines[-2:] == [["price", "excluded"], ["town", "text"]]
    assert ss.load("out.parquet.scaler.json") == ss.fit("train.parquet", exclude="price")


def test_fit_transform_and_inverse_round_trip(run_command):
    assert run_command("fit train.parquet -o s.json")[0] == 0
    report = json.loads(run_command("transform s.json test.parquet -o out.parquet --json")[1])
    assert report["columns"]["size"] == {"below": 0, "above": 1, "infinite": 0}
    assert pq.read_table("out.parquet")["size"].to_pylist() == [3]
    assert run_command("inverse s.json out.parquet -o back.parquet --dtype original")[0] == 0
    assert pq.read_table("back.parquet").equals(pq.read_table("test.parquet"))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "--method minmax --feature-range -1,1 --clip",
            {"method": "minmax", "feature_range": (-1, 1), "clip": True},
        ),
        (
            "--method robust --method price=power --quantile-range 10,90",
            {"method": {"*": "robust", "price": "power"}, "quantile_range": (10, 90)},
        ),
        (
            '--columns "a,b",s* --ddof 1 --dtype float32',
            {"columns": ["a,b", "s*"], "ddof": 1, "dtype": "float32"},
        ),
        (
            "--missing-values 9,-1 --missing-values price=-200",
            {"missing_values": {"*": [9, -1], "price": -200}},
        ),
        (
            "--method quantile --n-quantiles 5 --output-distribution normal",
            {"method": "quantile", "n_quantiles": 5, "output_distribution": "normal"},
        ),
        (
            "--by town --on-unseen global --where size>0 --weights size",
            {"by": "town", "on_unseen": "global", "where": "size>0", "weights": "size"},
        ),
        (
            "--winsorize 0.1,0.9 --on-inf skip --threads 1",
            {"winsorize": (0.1, 0.9), "on_inf": "skip"},
        ),
    ],
)
def test_flags_match_python_options(run_command, flags, options):
    assert run_command(f"fit train.parquet -o s.json {flags}")[0] == 0
    assert ss.load("s.json") == ss.fit("train.parquet", **options)


def test_show_prints_merged_scaler(run_command):
    run_command("fit train.parquet -o a.json")
    run_command("fit test.parquet -o b.json")
    assert run_command("merge a.json b.json -o both.json")[0] == 0
    summary = json.loads(run_command("show both.json --json")[1])
    assert summary["rows"] == 3
    assert summary["columns"][0]["mean"] == 2000
    assert summary["left"] == {"town": "text"}
    assert "fitted on 3 rows" in run_command("show both.json")[1]


def test_fit_reports_zero_interquartile_range(run_command, write):
    write({"x": [1, 2, 2, 2, 3]})
    assert (
        "no spread between its quantiles"
        in run_command("fit in.parquet -o s.json --method robust")[1]
    )


def test_dry_run_lists_skipped_columns_and_writes_nothing(run_command, write):
    write({"x": [2], "n": [2**60], "s": ["a"]})
    files_before = sorted(os.listdir())
    preview = json.loads(run_command("scale in.parquet -o out --dry-run --json")[1])
    assert preview["columns"] == {"x": "standard"}
    assert list(preview["left"]) == ["s", "n"]
    assert "float64 would merge" in run_command("fit in.parquet -o out --dry-run")[1]
    assert sorted(os.listdir()) == files_before


@pytest.mark.parametrize(
    ("line", "expected_status", "message"),
    [
        ("scale train.parquet", 2, "--output"),
        ("scale train.parquet -o out --method best", 2, "'best'"),
        ("scale train.parquet -o out --feature-range 1", 2, "--feature-range"),
        ("scale train.parquet -o out --part-size big", 2, "--part-size"),
        ("scale train.parquet -o train.parquet --overwrite", 2, "never written to"),
        ("scale train.parquet -o out --columns prize", 1, "did you mean 'price'"),
        ("scale absent.parquet -o out", 1, "absent.parquet"),
        ("scale train.parquet -o test.parquet", 1, "--overwrite"),
        ("scale train.parquet -o test.parquet/out", 1, "cannot write"),
        ("show train.parquet", 1, "train.parquet is not a usable scaler file"),
        ("transform absent.json train.parquet -o out", 1, "absent.json"),
    ],
)
def test_invalid_command_prints_error_and_writes_nothing(
    run_command, line, expected_status, message
):
    status, out, error = run_command(line)
    assert status == expected_status
    assert not out
    assert message in error
    assert sorted(os.listdir()) == ["test.parquet", "train.parquet"]


def test_control_characters_in_names_are_escaped(run_command, write):
    write({"\x1b]0;title\x07[bold]x\n": [1, 2], "\x1b[2J": ["a", "b"]})
    _, out, _ = run_command("fit in.parquet -o s.json")
    _, _, error = run_command("fit in.parquet -o t.json --columns y")
    assert r"\x1b]0;title\x07[bold]x\n" in out
    assert "\x1b" not in out + error


def test_version_flag_prints_version():
    assert (
        subprocess.check_output([*COMMAND, "--version"], text=True)
        == f"streamscale {ss.__version__}\n"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_is_shown_only_on_a_terminal(run_command):
    arguments = [*COMMAND, "scale", "train.parquet", "-o", "out", "--overwrite"]
    assert b"writing" not in subprocess.run(arguments, capture_output=True, check=True).stderr
    controller_fd, terminal_fd = os.openpty()
    subprocess.run(
        arguments,
        stdout=subprocess.DEVNULL,
        stderr=terminal_fd,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    terminal_output = os.read(controller_fd, 1 << 16)
    for descriptor in (controller_fd, terminal_fd):
        os.close(descriptor)
    assert b"writing" in terminal_output
    assert b"0:00:00" in terminal_output
