"""The layers are those that docs/architecture.md shows, and start-up imports little."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys

import pytest

import streamscale as ss
from tests.support import ROOT, read_code_blocks

PACKAGE = ROOT / "streamscale"
OPTIONAL_FEATURE_MODULES = [
    "accumulators.likelihood",
    "accumulators.quantiles",
    "columnar.array_chunks",
    "columnar.groups",
    "dataloader",
    "diagnostics.drift",
    "fitting.stored_quantiles",
    "fitting.wide_arrays",
    "model.keys",
    "output.incremental",
    "parquet.dictionary_columns",
    "parquet.list_columns",
    "parquet.rewrite.assembly",
    "parquet.rewrite.by_rows",
    "parquet.rewrite.indicators",
    "sources.conforming",
    "sources.csv.source",
    "sources.delta.source",
    "transform.file_sections",
]


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def build_import_graph():
    """Return the modules of the package that each module imports, also within functions."""
    paths = {get_module_name(path): path for path in PACKAGE.rglob("*.py")}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= paths.keys() & {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module in paths:
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    graph[name].add(submodule if submodule in paths else node.module)
    return graph


def read_layer_numbers():
    """Return each package's layer in the page's first listing, counted from its last line."""
    _, listing, _ = read_code_blocks("docs/architecture.md")[0]
    layer_numbers = {}
    for number, line in enumerate(reversed(listing.splitlines())):
        for package in re.findall(r"(\w+)(?:/|\.py)", line.partition("  ")[0]):
            layer_numbers[package] = number
    return layer_numbers


def list_imported_modules(code, working_directory):
    """Run `code` in a new process, and return the words of its output and its modules' names."""
    lines = ["import sys, streamscale as ss", code, "print(*sys.modules)"]
    if "run(" in code:
        lines.insert(1, "from streamscale.cli import run")
    command = [sys.executable, "-c", "\n".join(lines)]
    return set(subprocess.check_output(command, cwd=working_directory, text=True).split())


def test_packages_import_only_from_lower_layers():
    layer_numbers = read_layer_numbers()
    graph = build_import_graph()
    del graph["streamscale"], graph["streamscale.__main__"]
    assert {name.split(".")[1] for name in graph} == layer_numbers.keys()

    upward_imports = set()
    for name, imported_names in graph.items():
        package = name.split(".")[1]
        for imported_name in imported_names - {"streamscale"}:
            imported_package = imported_name.split(".")[1]
            is_lower = layer_numbers[imported_package] < layer_numbers[package]
            if imported_package != package and not is_lower:
                upward_imports.add((name, imported_name))
    assert upward_imports == set()


def test_modules_have_no_import_cycle():
    graph = build_import_graph()
    import_order = list(graphlib.TopologicalSorter(graph).static_order())  # raises on a cycle
    assert len(import_order) == len(graph)


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import streamscale", "numpy click"),
        ("run(['--help']); run(['show', 'scaler.json'])", "numpy numba pyarrow polars"),
        ("ss.load('scaler.json').columns", "numba pyarrow polars"),
        ("run(['scale', 'in.parquet', '-o', 'out'])", "polars pandas duckdb sklearn rich"),
        (
            "run(['scale', 'in.parquet', '-o', 'out'])",
            "msgspec pyarrow.compute streamscale.columnar.predicate streamscale.sources.queries",
        ),
        (
            "run(['scale', 'in.parquet', '-o', 'out'])",
            "streamscale.cli.export streamscale.cli.inspection",
        ),
        ("ss.fit('in.parquet')", "streamscale.output.writer"),
        ("ss.load('scaler.json').transform_files('in.parquet', 'out')", "streamscale.fitting"),
        (
            "list(ss.load('scaler.json').batches('in.parquet', 1))",
            "streamscale.fitting streamscale.output streamscale.sources.arrays",
        ),
        ("run(['scale', 'in.parquet', '-o', 'out', '--missing-values', '1'])", "polars pandas"),
        ("run(['scale', 'in.parquet', '-o', 'out', '--by', 'x'])", "polars pandas"),
        ("run(['scale', 'parts', '-o', 'out', '--where', 'year < 2021'])", "polars pandas"),
        ("run(['scale', 'parts', '-o', 'out', '--by', 'year,shop'])", "polars pandas"),
    ],
)
def test_entry_point_avoids_slow_imports(write, tmp_path, code, forbidden_modules):
    ss.fit(write({"x": [1, 2], "y": [1, 3]})).save(tmp_path / "scaler.json")
    partition = tmp_path / "parts/year=2020/shop=a"
    partition.mkdir(parents=True)
    shutil.copy(tmp_path / "in.parquet", partition)

    assert list_imported_modules(code, tmp_path) & set(forbidden_modules.split()) == set()


def test_plain_parquet_jobs_import_no_optional_feature(write, tmp_path):
    write({"x": [1, 2], "y": [1.0, 3.0]})
    code = """
assert run(['scale', 'in.parquet', '-o', 'scaled']) == 0
assert run(['fit', 'in.parquet', '-o', 'scaler.json']) == 0
assert run(['transform', 'scaler.json', 'in.parquet', '-o', 'transformed']) == 0
"""
    feature_modules = {f"streamscale.{name}" for name in OPTIONAL_FEATURE_MODULES}
    assert feature_modules <= build_import_graph().keys()

    assert list_imported_modules(code, tmp_path) & feature_modules == set()
