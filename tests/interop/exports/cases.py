"""Scalers to export, with test data that takes each of them beyond its training range."""

from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.testing import assert_allclose

import streamscale as ss

NAMES = [
    "a b",
    'say "hi"',
    "it's",
    "a.b",
    "^a.*$",
    "*",
    "x`y\\",
    '"; DROP TABLE t; --',
    "line\nbreak",
    "select",
    "größe",
    "t",
    ":x",
    "_scaling_1",
]
"""Column names that an export must quote or escape."""


@dataclass
class Case:
    """A scaler that is fitted on `train` with `options`, and applied to `test`."""

    train: pa.Table
    test: pa.Table
    options: dict = field(default_factory=dict)

    @cached_property
    def scaler(self):
        return ss.fit(self.train, **self.options)

    @cached_property
    def expected(self):
        return self.scaler.transform(self.test)


def generate_numeric_table(seed, spread=1, row_count=120):
    """Return columns of many distributions and types. A larger `spread` widens their ranges."""
    rng = np.random.default_rng(seed)
    return pa.table(
        {
            "id": [f"{seed}-{row:03}" for row in range(row_count)],
            "count": rng.integers(-3 * spread, 47 * spread, row_count),
            "skewed": pa.array(
                rng.lognormal(0, spread, row_count), mask=rng.random(row_count) < 0.1
            ),
            "label": rng.choice(["x", "y"], row_count),
            "mixed": 2 - rng.gamma(2, 3 * spread, row_count),
            "tied": rng.choice([0, 0, 0, 1, 2, 2, 7 * spread], row_count).astype(np.int8),
            "single": rng.normal(5, spread, row_count).astype(np.float32),
            "constant": np.full(row_count, 3.0 * spread),
            "tiny": rng.normal(0, 1e-20 * spread, row_count),
        }
    )


def replace_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))


TRAIN = generate_numeric_table(0)
FINITE = pa.concat_tables([TRAIN, generate_numeric_table(1, spread=2)])
_NON_FINITE = replace_column(
    generate_numeric_table(2, row_count=5), "skewed", [np.nan, np.inf, -np.inf, None, -3.0]
)
TEST = pa.concat_tables([FINITE, _NON_FINITE])

PIPELINES = [
    "fill(0) | clip(low=0) | log1p | standard",
    "standard | fill(median) | clip(high=1) | affine(1, -2) | minmax(-1, 1)",
    "clip(low=1e-30) | log | robust | squash(3)",
    "asinh | asinh | squash(0.5) | mad | asinh",
    "maxabs | clip(0.01, 9) | boxcox | percentile",
    "fill(mean) | l2 | standard | l1",
    "standard | quantile(n=9) | fill(0.5) | power",
    "none",
]
OPTIONS = {
    **{method: {"method": method} for method in ("standard", "minmax", "mean", "maxabs", "robust")},
    "max": {"method": "max"},
    "range": {"feature_range": (-1, 1)},
    "inexact range": {"feature_range": (-0.3, 0.1)},
    "clip": {"clip": True},
    "clipped minmax": {"method": "minmax", "clip": True, "exclude": "constant"},
    "clipped constant": {"method": "minmax", "clip": True},
    "winsorize": {"winsorize": (0.05, 0.95), "method": "robust"},
    "uniform": {"method": "quantile", "n_quantiles": 70},
    "normal": {"method": "quantile", "n_quantiles": 20, "output_distribution": "normal"},
    "power": {"method": "power"},
    "float32": {"dtype": "float32"},
    "mixed linear": {"method": {"count": "minmax", "tied": "robust"}, "feature_range": (1, 3)},
    "mixed": {"method": {"skewed": "power", "tied": "quantile", "tiny": "quantile"}, "clip": True},
    **{method: {"method": method} for method in PIPELINES},
}

_EXTREME = pa.table(
    {
        "id": list("abcdefghi"),
        "x": [1e-200, -1e-50, 1e-5, -0.5, 1e30, np.inf, -np.inf, np.nan, None],
        "y": [1.0] * 9,
    }
)
_BINARY = pa.table({"id": list("abc"), "flag": pa.array([0, 1, 9], pa.int8()), "x": [1, 9, 4]})
_FLOAT64_SENTINEL = pa.table({"id": list("abc"), "x": [1, -999.9, 3]})
_FLOAT32_SENTINEL = _FLOAT64_SENTINEL.cast(pa.schema({"id": pa.string(), "x": pa.float32()}))
_SENTINELS = pa.table(
    {
        "id": list("abcde"),
        "whole": [1, 9999, 3, -200, None],
        "single": pa.array([1, -999.9, 3, 4, 8], pa.float32()),
        "double": [1, -999.9, 3, np.inf, 0.5],
    }
)
_LARGE_OFFSET = pa.table({"id": list("abcdef"), "x": 1e9 + np.array([1, 2, 4, 9, 15, 40]) / 1000})
_SPECIAL_NAMES = pa.table(
    {"id": list("abc"), "a": list("xyz")}
    | {name: [index, 20, 49] for index, name in enumerate(NAMES)}
)

SCALARS = {
    **{name: Case(TRAIN, TEST, options) for name, options in OPTIONS.items()},
    **{
        method: Case(TRAIN, TEST, {"method": method})
        for method in ("clip(low=0) | log1p | quantile(n=40)", "power | quantile(normal, n=5)")
    },
    **{
        f"extreme {method}": Case(
            _EXTREME.slice(2, 2), _EXTREME, {"method": method, "dtype": "float32"}
        )
        for method in ("asinh", "squash(2)", "l2", "clip(low=-0.9) | log1p")
    },
    "two norm groups": Case(TRAIN, TEST, {"method": {"[ms]*ed": "fill(1) | l2", "ti*": "l1"}}),
    "float16": Case(TRAIN, TEST, {"dtype": "float16", "method": "asinh"}),
    "norm with missing values": Case(TRAIN, TEST, {"method": "l2"}),
    "binary": Case(_BINARY, _BINARY, {"missing_values": 9}),
    "filled sentinels": Case(_BINARY, _BINARY, {"missing_values": 9, "method": "fill(2) | max"}),
    "label": Case(_BINARY, _BINARY, {"label": "x", "method": {"x": "log | standard"}}),
    "near a sentinel": Case(
        _FLOAT64_SENTINEL,
        _FLOAT32_SENTINEL.cast(_FLOAT64_SENTINEL.schema),
        {"missing_values": -999.9},
    ),
    "sentinels": Case(
        _SENTINELS, _SENTINELS, {"missing_values": [9999, -200, -999.9, np.inf], "clip": True}
    ),
    "far from zero": Case(_LARGE_OFFSET, _LARGE_OFFSET),
    "power far from zero": Case(_LARGE_OFFSET, _LARGE_OFFSET, {"method": "power"}),
    "one knot": Case(_LARGE_OFFSET.slice(2, 1), _LARGE_OFFSET, {"method": "quantile"}),
    "names": Case(_SPECIAL_NAMES, _SPECIAL_NAMES, {"clip": True}),
}
FLOAT32_SENTINEL = Case(_FLOAT64_SENTINEL, _FLOAT32_SENTINEL, {"missing_values": -999.9})
OUTSIDE = {
    method: Case(
        pa.table({"id": list("abc"), "x": [1, 2, 9]}),
        pa.table({"id": list("ab"), "x": [2.0, -1.0]}),
        {"method": method},
    )
    for method in ("log", "log1p", "boxcox")
}
"""By operation, a case whose test data is outside that operation's domain."""


def build_grouped_case(*key_columns, unseen_key=None, **options):
    """Return a case with three groups, whose keys are the three values of each of `key_columns`.

    `unseen_key` is a fourth value of the first key column, which only the test data has.
    """
    key_names = [f"key {index}" for index in range(len(key_columns))]
    columns = {
        name: pa.array(keys).take([0, 1, 2] * 3)
        for name, keys in zip(key_names, key_columns, strict=True)
    }
    columns["x"] = [1, 50, 700, 2, 70, 900, 7, 55, None]
    columns["id"] = list("abcdefghi")
    train = pa.table(columns)
    test = train
    if unseen_key is not None:
        unseen_keys = pa.array([unseen_key], train["key 0"].type)
        unseen_row = replace_column(train.slice(0, 1), "key 0", unseen_keys)
        test = pa.concat_tables([train, replace_column(unseen_row, "id", ["z"])])
    return Case(train, test, {"by": key_names, **options})


_UNEVEN_TRAIN = TRAIN.select(["id", "skewed", "mixed"]).append_column(
    "k", [["a"] * 111 + list("bbbbbbccd")]
)
_UNEVEN_TEST = TEST.select(["id", "skewed", "mixed"]).append_column("k", [list("abcde") * 49])
_GROUPED_METHODS = (
    "quantile(n=30)",
    "power",
    "fill(median) | asinh | standard | l2 | affine(1, -2)",
)
GROUPS = {
    "text": build_grouped_case(["it's", None, "\\'); --"]),
    "like null": build_grouped_case(["", None, "<null key 0>"], method="robust"),
    "padded": build_grouped_case(["01", "1", "1.0"]),
    "integers": build_grouped_case([0, None, -7], feature_range=(-1, 1), clip=True),
    "long integers": build_grouped_case([2**60, 2**60 + 1, 3]),
    "floats": build_grouped_case([1e7, np.nan, 1.5e-5]),
    "booleans": build_grouped_case([True, False, None]),
    "dates": build_grouped_case([date(2024, 1, 31), date(1999, 12, 1), None]),
    "decimals": build_grouped_case([Decimal("10.00"), Decimal("0.50"), Decimal("0.00")]),
    "two keys": build_grouped_case(["a", "a", None], [1, None, 1]),
    "global": build_grouped_case(["a", "b", None], unseen_key="c", on_unseen="global"),
    "global digits": build_grouped_case(["0", "1", None], unseen_key="c", on_unseen="global"),
    **{
        method: Case(
            _UNEVEN_TRAIN, _UNEVEN_TEST, {"by": "k", "method": method, "on_unseen": "global"}
        )
        for method in _GROUPED_METHODS
    },
}
UNSEEN = build_grouped_case(["a", "b", "c"], [1, 2, 3], unseen_key="new")

_VECTORS = pa.table(
    {"id": list("abcde"), "v": [[1.0, 10.0], [2.0, None], None, [4.0, 70.0], [9999.0, 20.0]]}
)
VECTORS = {
    "standard": Case(
        _VECTORS, _VECTORS, {"columns": "v", "missing_values": 9999, "dtype": "float32"}
    ),
    "quantile": Case(_VECTORS, _VECTORS, {"columns": "v", "method": "quantile"}),
    "power": Case(_VECTORS, _VECTORS, {"columns": "v", "method": "power"}),
    "pipeline": Case(_VECTORS, _VECTORS, {"method": {"v": "fill(mean) | log | standard | l2"}}),
}
_KEYED_VECTORS = _VECTORS.append_column("k", [list("xxyyy")])
GROUPED_VECTORS = Case(
    _KEYED_VECTORS, _KEYED_VECTORS, {"method": {"v": "asinh | quantile"}, "by": "k"}
)
WRONG_LENGTH_VECTOR = pa.table({"id": ["a"], "v": [[1.0, 2.0, 3.0]]})

_RAGGED_LISTS = pa.table(
    {
        "id": list("abcdefg"),
        "v": [
            [3.0, -4.0],
            [0.0, 0.0, 0.0],
            None,
            [],
            [1e200, 1e200],
            [2.0, None, np.nan, 1.0],
            [9.0, 1.0],
        ],
    }
)
NORMS = {
    f"lists {method}": Case(
        _RAGGED_LISTS, _RAGGED_LISTS, {"method": {"v": method}, "missing_values": 9}
    )
    for method in ("l1", "l2", "fill(1) | asinh | l2 | squash(1) | l1", "none")
}

_STRUCT_VALUES = [{"n": i, "tag": "x", "in ner": {"it's": i * i / 2, "kept": i}} for i in range(4)]
_STRUCTS = pa.table(
    {"id": list("abcde"), "s": [*_STRUCT_VALUES, None], "s.dotted": [1, 2, 3, 4, 9]}
)
STRUCTS = Case(_STRUCTS, _STRUCTS, {"columns": ["s.n", "s.in ner.it's", "s.dotted"], "clip": True})
FILLED_STRUCTS = Case(
    _STRUCTS, _STRUCTS, {"columns": ["s.n", "s.dotted"], "method": "fill(3) | standard | l2"}
)


@dataclass
class InverseCase:
    """A scaler that is fitted on `train`, whose inverse is applied to `test` after scaling it.

    Every scaled column also gets rows with `extra_values`, which are in scaled units.
    """

    train: pa.Table
    test: pa.Table
    options: dict
    clip: bool = False
    extra_values: tuple = (0.0, 1e-200, -0.4, 2.9, -7.0, 7.0, np.inf, -np.inf, np.nan, None)

    @cached_property
    def scaler(self):
        return ss.fit(self.train, **self.options)

    @cached_property
    def scaled(self):
        table = self.scaler.transform(self.test).replace_schema_metadata()
        if not self.extra_values:
            return table
        extra_rows = table.slice(0, len(self.extra_values))
        extra_rows = replace_column(extra_rows, "id", list(map(repr, self.extra_values)))
        for name in self.scaler.columns:
            extra_rows = replace_column(extra_rows, name, self.extra_values)
        return pa.concat_tables([table, extra_rows])

    @cached_property
    def expected(self):
        return self.scaler.inverse_transform(self.scaled, clip=self.clip)


_INVERSE_NAMES = ["id", "skewed", "mixed", "tied", "constant"]
_INVERSE_TRAIN = TRAIN.select(_INVERSE_NAMES)
_INVERSE_TEST = FINITE.select(_INVERSE_NAMES)
_INVERSE_METHODS = (
    "robust | minmax(-0.3, 0.1)",
    "fill(1) | clip(low=0.01) | log | standard",
    "clip(low=0) | log1p",
    "asinh | squash(3)",
    "quantile(n=30)",
    "quantile(normal, n=9)",
    "power",
    "clip(low=0.01) | boxcox",
)
_BY_KEY = {"by": "k", "on_unseen": "global"}
INVERSES = {
    **{
        method: InverseCase(_INVERSE_TRAIN, _INVERSE_TEST, {"method": method})
        for method in _INVERSE_METHODS
    },
    "overflow": InverseCase(
        _INVERSE_TRAIN,
        _INVERSE_TEST,
        {"method": {"skewed": "log", "tied": "log1p", "*": "asinh"}},
        clip=True,
        extra_values=(1e4, -1e4),
    ),
    "power far from zero": InverseCase(
        _LARGE_OFFSET, _LARGE_OFFSET, {"method": "power"}, extra_values=(0.0, 1.0)
    ),
    "one knot": InverseCase(
        _LARGE_OFFSET.slice(0, 1), _LARGE_OFFSET, {"method": "quantile"}, extra_values=(0.5, 2.0)
    ),
    "binary": InverseCase(_BINARY, _BINARY, {"missing_values": 9}, clip=True, extra_values=()),
    "quantile by key": InverseCase(
        _UNEVEN_TRAIN, _UNEVEN_TEST, {"method": "quantile(n=9)", **_BY_KEY}
    ),
    "power by key": InverseCase(
        _UNEVEN_TRAIN, _UNEVEN_TEST, {"method": "power", **_BY_KEY}, clip=True
    ),
    "vector": InverseCase(_VECTORS, _VECTORS, {"method": {"v": "log | quantile"}}, extra_values=()),
    "vector by key": InverseCase(
        _KEYED_VECTORS, _KEYED_VECTORS, GROUPED_VECTORS.options, clip=True, extra_values=()
    ),
}


def assert_close(actual, expected, arrow_type=None):
    """Compare numbers within the tolerance that docs/exports.md states for `arrow_type`."""
    tolerance = {pa.float16(): 1e-3, pa.float32(): 2e-7}.get(arrow_type, 1e-12)
    assert_allclose(np.array(actual, float), np.array(expected, float), tolerance, tolerance)


def assert_same_table(actual, expected, *, float_types="exact"):
    """Compare the columns, their order, and the positions of nulls and NaN, after sorting by id.

    `float_types` is "exact", "sql" if float32 stands for float16, or "any" to skip that check.
    """
    assert actual.column_names == expected.column_names
    column_pairs = zip(actual.sort_by("id").columns, expected.sort_by("id").columns, strict=True)
    for actual_column, expected_column in column_pairs:
        _assert_same_array(
            actual_column.combine_chunks(), expected_column.combine_chunks(), float_types
        )


def _assert_same_array(actual, expected, float_types):
    assert actual.is_null() == expected.is_null()
    if pa.types.is_list(expected.type):
        assert actual.value_lengths().to_pylist() == expected.value_lengths().to_pylist()
        _assert_same_array(actual.flatten(), expected.flatten(), float_types)
    elif pa.types.is_struct(expected.type):
        assert actual.type.names == expected.type.names
        for actual_field, expected_field in zip(actual.flatten(), expected.flatten(), strict=True):
            _assert_same_array(actual_field, expected_field, float_types)
    elif pa.types.is_floating(expected.type):
        if float_types == "sql" and expected.type == pa.float16():
            assert actual.type == pa.float32()
        elif float_types != "any":
            assert actual.type == expected.type
        assert_close(actual.to_pylist(), expected.to_pylist(), expected.type)
    else:
        assert actual.cast(expected.type) == expected


def build_matrix(table, names, dtype=np.float64):
    """Return the columns called `names` as a matrix, with NaN for null."""
    columns = []
    for name in names:
        values = table[name].to_pylist()
        if pa.types.is_list(table[name].type):
            width = max(len(vector or ()) for vector in values)
            values = [vector or [None] * width for vector in values]
        columns.append(np.array(values, dtype))
    return np.column_stack(columns)
