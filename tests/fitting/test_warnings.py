"""What a fit reports about its training data and its options."""

import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.cli import run


def make_values(sentinel, dtype=np.float64):
    return np.append(np.linspace(10, 30, 200), [sentinel] * 5).astype(dtype)


@pytest.mark.parametrize(
    ("sentinel", "dtype"), [(-9999, np.float64), (-3.4028235e38, np.float32), (32767, np.int16)]
)
def test_sentinel_is_reported_with_a_working_suggestion(sentinel, dtype, caplog, tmp_path):
    table = pa.table({"x": make_values(sentinel, dtype)})
    scaler = ss.fit(table)
    (warning,) = scaler.warnings
    assert caplog.messages[-1] == warning
    scaler.save(tmp_path / "scaler.json")
    assert ss.load(tmp_path / "scaler.json").warnings == [warning]

    suggested_options = eval(f"dict({warning.partition('Consider ')[2].removesuffix('.')})")
    assert suggested_options == {"missing_values": {"x": [sentinel]}}
    assert ss.fit(table, **suggested_options).warnings == []


def test_frequent_extreme_near_float64_limit_does_not_overflow():
    assert ss.fit(make_values(1.797e308), "maxabs").rows == 205


def test_update_logs_only_new_warnings(caplog):
    scaler = ss.fit(make_values(20))
    for _ in range(3):
        scaler = scaler.update(make_values(-9999))
    assert sum("-9999" in message for message in caplog.messages) == 1


def test_sentinel_in_wide_array_is_reported(caplog):
    array = np.tile(make_values(20)[:, None], 500)
    array[:, 7] = make_values(-9999)
    assert ss.fit(array).warnings == caplog.messages[-1:] != []


def test_explicit_axis_none_is_rejected_with_a_working_suggestion():
    array = np.arange(6.0).reshape(2, 3)
    with pytest.raises(ss.OptionError, match="axis"):
        ss.fit(array, axis=None)
    scaled = ss.fit(array.reshape(-1, 1)).transform(array)
    np.testing.assert_allclose(scaled, (array - array.mean()) / array.std())


def test_unknown_flag_suggests_its_equivalent(capsys):
    assert run(["fit", "in.parquet", "-o", "scaler.json", "--include", "x"]) == 2
    assert "--columns" in capsys.readouterr().err
