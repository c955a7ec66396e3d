"""Finds the source files that a kernel's machine code depends on."""

import hashlib
import os
import re
from functools import cache

# Paths are strings, since `Path` objects would double the time that this adds to every start.
_JIT_DIRECTORY = os.path.normpath(os.path.dirname(__file__))
_PACKAGE_DIRECTORY = os.path.dirname(_JIT_DIRECTORY)
# These only locate machine code, so editing them invalidates no kernel.
_IGNORED_FILES = {os.path.join(_JIT_DIRECTORY, name) for name in ("cache.py", "dependencies.py")}
# Parsing with `ast` would slow every start. A test compares this pattern with `ast` for every
# module of the package, and forbids dynamic imports in a kernel's dependencies.
_IMPORT_PATTERN = re.compile(r"\n *+(?:lazy )?(?:from ([\w.]+) )?import (\([^)]*|.*)")


@cache
def hash_sources(path: str) -> str:
    """Return a digest of the module at `path` and of its dependencies."""
    digest = hashlib.sha256()
    for dependency in find_dependencies(path):
        digest.update(read_module(dependency)[0])
    return digest.hexdigest()


def find_dependencies(path: str) -> list[str]:
    """Return `path` and every file of the package that it imports, directly or indirectly."""
    visited: dict[str, None] = {}
    pending = [os.path.normpath(path)]
    while pending:
        path = pending.pop()
        if path not in visited and path not in _IGNORED_FILES:
            visited[path] = None
            pending += read_module(path)[1]
    return list(visited)


@cache
def read_module(path: str) -> tuple[bytes, list[str]]:
    """Return a module's digest, and the files of the package that it imports directly."""
    with open(path, encoding="utf-8") as file:
        text = file.read()
    imported_files: list[str] = []
    for module, names in _IMPORT_PATTERN.findall(f"\n{text}"):
        if module.startswith("."):
            relative_module = module.lstrip(".")
            directory = os.path.join(path, *[os.pardir] * (len(module) - len(relative_module)))
            imported_files += _resolve_import(directory, relative_module, names)
        elif module.partition(".")[0] == "streamscale":
            imported_files += _resolve_import(_PACKAGE_DIRECTORY, module.partition(".")[2], names)
        elif not module and "streamscale" in names:
            for submodule in re.findall(r"\bstreamscale\b\.?([\w.]*)", names):
                imported_files += _resolve_import(_PACKAGE_DIRECTORY, submodule, "")
    return hashlib.sha256(text.encode()).digest(), imported_files


def _resolve_import(directory: str, module: str, names: str) -> list[str]:
    """Return the files of `from module import names`, where `module` is below `directory`."""
    target, is_package = _locate_module(directory, module)
    if not is_package:
        return [f"{target}.py"]
    files = [os.path.join(target, "__init__.py")]
    for name in re.findall(r"\w+", names):
        files += [os.path.join(target, f"{name}.py"), os.path.join(target, name, "__init__.py")]
    return list(filter(os.path.exists, files))


@cache
def _locate_module(directory: str, module: str) -> tuple[str, bool]:
    """Return the path of `module` without a suffix, and whether that is a directory."""
    path = os.path.normpath(os.path.join(directory, *module.split(".")))
    return path, os.path.isdir(path)
