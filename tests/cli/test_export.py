import duckdb
import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.cli import run


@pytest.fixture(autouse=True)
def saved_scaler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ss.fit(pa.table({"x": [1, 3], "y": [0, 10]})).save("s.json")


def run_export(line):
    return run(["export", "s.json", *line.split()])


def test_sql_is_printed_to_standard_output(capsys):
    assert run_export("--to sql --table houses --columns x --table-columns y,x") == 0
    with duckdb.connect() as database:
        database.execute("CREATE TABLE houses AS SELECT 4 AS x, 7 AS y")
        assert database.execute(capsys.readouterr().out).fetchall() == [(7, 2)]


def test_onnx_is_written_to_file():
    assert run_export("--to onnx -o s.onnx --input-type float32") == 0
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession("s.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"features": np.float32([[4, 0]])})[0].tolist() == [[2, -1]]


def test_existing_file_is_replaced_only_with_overwrite(tmp_path):
    file = tmp_path / "q.sql"
    file.write_text("existing")
    assert run_export("--to sql -o q.sql") == 1
    assert file.read_text() == "existing"
    assert run_export("--to sql --dialect spark -o q.sql --overwrite") == 0
    assert file.read_text() == ss.load("s.json").to_sql("data", "spark") + "\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--to onnx", "with -o"),
        ("--to onnx -o m --table t", "--table requires --to sql"),
        ("--to sql --dialect oracle", "'oracle'"),
        ("--to sql -o s.json --overwrite", "s.json"),
    ],
)
def test_invalid_flags_exit_with_usage_error(capsys, line, message):
    assert run_export(line) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("text", ["a\x1b[2J", "a\x9b2J", "a\rb"])
@pytest.mark.parametrize("is_key", [False, True])
def test_control_characters_are_written_only_to_a_file(tmp_path, capsys, text, is_key):
    columns = {"x": [1, 3], "k": [text] * 2} if is_key else {text: [1, 3], "k": ["a"] * 2}
    scaler = ss.fit(pa.table(columns), by="k")
    scaler.save("s.json", overwrite=True)
    assert run_export("--to sql") == 2
    captured = capsys.readouterr()
    assert not captured.out
    assert "-o" in captured.err
    assert run_export("--to sql -o q.sql") == 0
    assert (tmp_path / "q.sql").read_bytes().decode() == scaler.to_sql("data") + "\n"
