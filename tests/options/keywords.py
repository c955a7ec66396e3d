"""Writes `options/keywords.py` from the options' declarations: `python -m tests.options.keywords`.

A type checker cannot follow a dataclass into keyword arguments, so it is given this copy.
"""

import re
import subprocess
import sys
from dataclasses import fields

from streamscale.options import types
from streamscale.options.batch import BatchOptions
from streamscale.options.drift import DriftThresholds
from streamscale.options.fit import FitOptions
from streamscale.options.read import ReadOptions
from streamscale.options.transform import TransformOptions
from streamscale.options.write import TransformWriteOptions, WriteOptions
from tests.support import ROOT

TARGET = ROOT / "streamscale" / "options" / "keywords.py"
KINDS = {"Fitting": FitOptions} | {
    kind.__name__: kind
    for kind in (
        ReadOptions,
        WriteOptions,
        TransformWriteOptions,
        TransformOptions,
        BatchOptions,
        DriftThresholds,
    )
}
POSITIONAL = ("method", "size")
COMBINED = {
    "Fit": "Fitting, Reading",
    "Scale": "Fitting, Reading, Writing",
    "Transform": "Applying, Reading",
    "TransformFiles": "Applying, Reading, Transforming",
    "Batches": "Batching, Applying, Reading",
    "Check": "Thresholds, Reading",
}
HEAD = '''"""The options as keywords. `python -m tests.options.keywords` writes this file."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from streamscale.options.types import {names}
'''


def source():
    classes = [
        f"class {name}(TypedDict, total=False):\n"
        + "".join(
            f"    {option.name}: {option.metadata['accepts']} | None\n"
            for option in fields(kind)
            if option.name not in POSITIONAL
        )
        for name, kind in KINDS.items()
    ]
    classes += [f"class {name}({bases}): ...\n" for name, bases in COMBINED.items()]
    used = set(re.findall(r"\w+", "".join(classes))) - {"Any", "Literal", "Mapping", "TypedDict"}
    text = "\n\n".join([HEAD.format(names=", ".join(sorted(used & set(vars(types))))), *classes])
    formatter = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.check_output(formatter, input=text, text=True, cwd=ROOT)


if __name__ == "__main__":
    TARGET.write_text(source())
