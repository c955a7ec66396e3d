"""An edit to anything that a kernel imports must invalidate its machine code."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

from streamscale.jit import dependencies
from tests.support import ROOT

PACKAGE_DIRECTORY = ROOT / "streamscale"
MODULE_PATHS = sorted(PACKAGE_DIRECTORY.rglob("*.py"))


def find_dependencies(path):
    return list(map(Path, dependencies.find_dependencies(str(path))))


def parse_imported_files(path):
    package = ".".join(path.parent.relative_to(ROOT).parts)
    modules = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            modules.add(module)
            modules.update(f"{module}.{alias.name}" for alias in node.names)
    stems = [module.replace(".", "/") for module in modules if module.startswith("streamscale")]
    files = {ROOT / f"{stem}{suffix}" for stem in stems for suffix in (".py", "/__init__.py")}
    return files.intersection(MODULE_PATHS)


def test_import_pattern_agrees_with_python_parser():
    for path in MODULE_PATHS:
        _, imported_files = dependencies.read_module(str(path))
        assert parse_imported_files(path) <= set(map(Path, imported_files)), path


def test_kernel_dependencies_have_no_dynamic_imports():
    kernel_paths = [path for path in MODULE_PATHS if b"kernel\ndef " in path.read_bytes()]
    files = {file for path in kernel_paths for file in find_dependencies(path)}
    assert len(files) > len(kernel_paths) > 10
    # `from streamscale import x` would make every module of the package a dependency.
    assert PACKAGE_DIRECTORY / "__init__.py" not in files
    for path in files:
        assert not re.search(r"import_module|__import__", path.read_text("utf-8")), path


@pytest.mark.parametrize(
    "source",
    [
        "from streamscale.kernels.blocks import REPEATED",
        "from streamscale.kernels import (\n    arena,\n    blocks as aliased,\n)",
        "import os, streamscale.kernels.blocks as blocks",
        "lazy from streamscale.kernels.blocks import REPEATED",
        "def get_constant():\n    from streamscale.kernels.blocks import REPEATED",
    ],
)
def test_absolute_import_is_a_dependency(source, tmp_path):
    path = tmp_path / "probe.py"
    path.write_text(source)
    assert PACKAGE_DIRECTORY / "kernels/blocks.py" in find_dependencies(path)


def test_relative_import_is_a_transitive_dependency(tmp_path):
    sources = {
        "inner/probe.py": "from . import sibling",
        "inner/sibling.py": "from ..constants import LIMIT",
        "constants.py": "LIMIT = 1",
    }
    (tmp_path / "inner").mkdir()
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    assert find_dependencies(tmp_path / "inner/probe.py") == [tmp_path / name for name in sources]
