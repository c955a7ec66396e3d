"""An element-wise operation needs only an `OperationSpec`, scalar functions and formulas."""

import os
import shutil
import subprocess
import sys

import pytest

from streamscale.kernels.step_evaluator import FORWARD_KERNELS, INVERSE_KERNELS
from streamscale.model.steps import STEP_TYPES
from streamscale.options.operations import OPERATION_SPECS
from streamscale.options.pipeline import parse_pipeline
from tests.support import ROOT

ELEMENTWISE_SPECS = {name: spec for name, spec in OPERATION_SPECS.items() if spec.elementwise}

# The recipe of docs/architecture.md, as the code to append to each module.
NEW_OPERATION = {
    "options/operations.py": """
OPERATION_SPECS["root"] = OperationSpec(
    "root",
    defaults={"unit": 1},
    accepts=lambda unit: _is_finite_number(unit) and unit > 0,
    usage="a unit above 0",
    elementwise=ElementwiseSpec(example="root(2)", domain_lower_bound=0.0),
)
""",
    "kernels/steps.py": """
@generate_kernel("root")
def apply_root(x: float, unit: float) -> float:
    return math.sqrt(x / unit)


@generate_kernel("root", inverse=True)
def invert_root(y: float, unit: float) -> float:
    return y * y * unit
""",
    "interop/exports/formulas.py": """
@register_formula("root")
def _build_root(x: Term, step: Any, lookup: ParameterLookup) -> Term:
    return Term("sqrt", clip_below(x, 0.0) / lookup(step.unit))


@register_formula("root", inverse=True)
def _invert_root(y: Term, step: Any, lookup: ParameterLookup) -> Term:
    return y * y * lookup(step.unit)
""",
}

USE_NEW_OPERATION = """
import json
import pickle
from pathlib import Path

import duckdb
import polars as pl
import pytest

import streamscale as ss
from streamscale.cli import run

data = pl.DataFrame({"key": ["a", "a", "b", "b"], "x": [4.0, 16, 36, 100]})
expected = [0.5, 1, 0.6, 1]
data.write_parquet("data.parquet")
ss.fit(data, "root(4) | max", by="key").save("scaler.json")
scaler = ss.load("scaler.json")

assert scaler.transform(data)["x"].to_list() == expected
assert scaler.inverse_transform(scaler.transform(data)).equals(data)
assert data.with_columns(scaler.to_polars())["x"].to_list() == expected
assert duckdb.sql(scaler.to_sql("data")).pl()["x"].to_list() == expected
assert scaler.transform(data).with_columns(scaler.to_polars(inverse=True)).equals(data)
assert ss.fit(data, "root").to_onnx().graph.node
assert run(["scale", "data.parquet", "-o", "out.parquet", "--method", "root(unit=4)"]) == 0
assert pl.read_parquet("out.parquet")["x"].to_list() == [1, 2, 3, 5]

plan = pickle.loads(pickle.dumps(scaler._model.columns[0].plan))  # as Dask does
assert plan.steps[0].unit.tolist() == [4]

with pytest.raises(ss.DataError, match="'x' gives root the value -"):
    scaler.transform(data.with_columns(x=-pl.col("x")))
with pytest.raises(ss.OptionError, match="a unit above 0"):
    ss.fit(data, "root(0)")
with pytest.raises(ss.OptionError, match="scikit-learn"):
    ss.fit(data, "root").to_sklearn()

stored_step = json.loads(Path("scaler.json").read_text())["columns"][0]["steps"][0]
assert stored_step == {"step": "root", "unit": 4}
assert not type(plan.steps[0])(-plan.steps[0].unit).is_valid()
assert run(["fit", "--help"]) == 0
"""


def test_new_elementwise_operation_works_in_every_interface(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "streamscale", tmp_path / "streamscale", ignore=ignored)
    for module, code in NEW_OPERATION.items():
        with (package / module).open("a", encoding="utf-8") as file:
            file.write(code)
    result = subprocess.run(
        [sys.executable, "-c", USE_NEW_OPERATION],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "root" in result.stdout  # the help lists it


@pytest.mark.parametrize("spec", ELEMENTWISE_SPECS.values(), ids=ELEMENTWISE_SPECS)
def test_elementwise_example_uses_its_operation(spec):
    assert spec.name in [operation.name for operation in parse_pipeline(spec.elementwise.example)]


SECTION_STEP_NAMES = {name for name in STEP_TYPES if name.startswith("section_")}


@pytest.mark.parametrize(
    "name", sorted(STEP_TYPES.keys() - {"cast", "normalize_across"} - SECTION_STEP_NAMES)
)
def test_step_has_its_kernels(name):
    assert name in FORWARD_KERNELS
    assert (name in INVERSE_KERNELS) == STEP_TYPES[name].has_inverse


def test_stored_step_names_and_keys_do_not_change():
    """Scaler files store these, and the identity of a scaler depends on their order."""
    expected = {
        "mask": ["sentinels"],
        "fill": ["value"],
        "clip": ["low", "high"],
        "log": [],
        "log1p": [],
        "asinh": [],
        "squash": ["bound"],
        "curve": ["knots"],
        "probit": ["margin"],
        "power": ["exponent", "anchor", "low", "high"],
        "boxcox": ["exponent", "anchor"],
        "affine": ["offset", "scale"],
        "stretch": ["low", "high"],
        "normalize": ["order"],
        "normalize_across": ["order"],
        "cast": ["type"],
    }
    assert {name: STEP_TYPES[name].list_stored_keys() for name in expected} == expected
