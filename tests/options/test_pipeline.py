"""Parsing the text of a method."""

import re

import numpy as np
import pytest

import streamscale as ss
from streamscale.cli import run
from streamscale.options.pipeline import format_pipeline, parse_pipeline


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fill( 0 )|log1p  |standard", "fill(0) | log1p | standard"),
        ("(fill(mean)\n | clip(low = -1))", "fill(mean) | clip(low=-1)"),
        ("quantile(normal, n=50)", "quantile(normal, n=50)"),
        ("clip(-inf, 3) | clip(None, 2)", "clip(-inf, 3) | clip(None, 2)"),
    ],
)
def test_whitespace_and_parentheses_are_normalized(text, expected):
    assert format_pipeline(parse_pipeline(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fill(0) | lgo1p | standard", "no method 'lgo1p' (operation 2 of"),
        ("fill(0) | log1q", "did you mean 'log1p'"),
        ("log | fill(0", "'fill(0' (operation 2 of"),
        ("log | | standard", "'' (operation 2 of"),
        ("log | fill", "'fill' (operation 2 of 'log | fill') is invalid: fill takes a number"),
        ("fill(mode)", "a number, mean or median"),
        ("fill(True)", "a number, mean or median"),
        ("fill([1])", "a number, mean or median"),
        ("clip", "one bound or both"),
        ("clip(3, 1)", "the lower first"),
        ("clip(1, low=0)", "one bound or both"),
        ("log(2)", "log takes no settings"),
        ("standard(centre=False)", "center and scale"),
        ("squash(0)", "above 0"),
        ("affine(1, 0)", "other than 0"),
        ("winsorize(1, 99)", "from 0 to 1"),
        ("quantile(n=2.5)", "n from 2"),
        ("fill(__import__('os').getpid())", "a number, mean or median"),
        ("os.getpid()", "cannot parse"),
        ("log + 1", "cannot parse"),
        ("log | " * 40 + "log", "limited to 32 operations"),
        ("-" * 1900 + "1", "cannot parse"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_method_error_names_the_operation(text, message):
    with pytest.raises(ss.OptionError, match=re.escape(message)):
        ss.fit(np.eye(2), text)


@pytest.mark.parametrize("options", [{"method": "log2p1x"}, {"method": "sqrt"}, {"wheel": "x"}])
def test_dissimilar_name_is_not_suggested(options):
    with pytest.raises(ss.StreamscaleError) as error:
        ss.fit(np.eye(2), **options)
    assert "did you mean 'l1'" not in str(error.value)
    assert "did you mean 'header'" not in str(error.value)


def test_explicit_settings_override_shorthand_options():
    values = np.array([[0.0, 0], [2, 2]])
    scaler = ss.fit(values, {"0": "minmax", "1": "minmax(high=3)"}, feature_range=(-1, 1))
    assert scaler.transform(values).tolist() == [[-1, -1], [1, 3]]


@pytest.mark.parametrize(
    ("flags", "methods"),
    [
        (
            ["log=fill(0) | clip(low=0, high=9) | log1p"],
            {"log": "fill(0) | clip(low=0, high=9) | log1p"},
        ),
        (["a=b=clip(low=0)"], {"a=b": "clip(low=0)"}),
        (["a|b=asinh|max"], {"a|b": "asinh | max"}),
        (["a,b=minmax(-1, 1)"], {"a,b": "minmax(-1, 1)"}),
        (['"max,log"=mean'], {"max,log": "mean"}),
        (['"a,b=robust",log=max'], {"a,b": "robust", "log": "max"}),
        (["minmax(-1, 1),log=max"], {"log": "max", "a=b": "minmax(-1, 1)"}),
        (["clip(low=0)", "f(x=mad"], {"log": "clip(low=0)", "f(x": "mad"}),
    ],
)
def test_method_flag_accepts_any_column_name(write, tmp_path, flags, methods):
    names = ["log", "a=b", "a|b", "a,b", "max,log", "f(x"]
    source = write({name: [1.0, 2, 4] for name in names})
    scaler_path = tmp_path / "scaler.json"
    method_flags = [f"--method={flag}" for flag in flags]
    assert run(["fit", str(source), "-o", str(scaler_path), *method_flags]) == 0
    method_by_column = dict(ss.load(scaler_path).stats.select("column", "method").rows())
    assert method_by_column.items() >= methods.items()


def test_method_flag_error_names_the_operation(write, tmp_path, capsys):
    arguments = ["fit", str(write({"x": [1.0]})), "-o", str(tmp_path / "s")]
    assert run([*arguments, "--method", "x=clip(low=0) | lgo1p"]) == 2
    assert "no method 'lgo1p' (operation 2 of 'clip(low=0) | lgo1p')" in capsys.readouterr().err
