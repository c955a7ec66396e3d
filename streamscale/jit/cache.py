"""Stores and loads a kernel's machine code, prebuilt in the wheel or cached by a previous run."""

import hashlib
import os
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from streamscale.jit.dependencies import hash_sources
from streamscale.jit.loader import MachineCode, import_numba_module
from streamscale.version import __version__

used_files: set[Path] = set()
"""The cache files of the kernels that this process has loaded or compiled."""

_PREBUILT_DIRECTORY = Path(__file__).with_name("prebuilt")
_X86_64_V2 = {"cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"}
_X86_64_V3 = _X86_64_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
CODEGEN_VARIABLES = ("NUMBA_BOUNDSCHECK", "NUMBA_ENABLE_AVX", "NUMBA_OPT")
"""The environment variables that change the machine code for a given CPU target."""

type Target = tuple[str, str]
"""An LLVM CPU name and its feature string."""


class KernelCache:
    """The machine code of one kernel: a file per signature, named by a digest of its dependencies.

    numba's cache loads the whole compiler before it reads a file, fails where nothing is
    writable, misses edits to a callee, and shares an index that processes race on.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._kernel_name = function.__name__
        # Hash the sources now: by the first call, they may differ from what was imported.
        source_digest = hash_sources(function.__code__.co_filename)
        self._source_key = (_describe_closure(function), source_digest)

    def load_code(self, signature: str) -> MachineCode | None:
        """Return the machine code for the argument types `signature`, or None on a cache miss."""
        for target in _list_compatible_targets():
            file_name = self._format_file_name(signature, target)
            for directory in [_PREBUILT_DIRECTORY, *_list_cache_directories()]:
                path = directory / file_name
                with suppress(OSError, zlib.error):
                    fields = pickle.loads(zlib.decompress(path.read_bytes()))
                    used_files.add(path)
                    return MachineCode(*fields)
        return None

    def save_code(self, signature: str, code: MachineCode) -> None:
        """Write `code` atomically to the first writable cache directory, if there is one."""
        file_name = self._format_file_name(signature, _get_compilation_target())
        data = zlib.compress(pickle.dumps(tuple(code)))  # zlib's checksum detects corruption
        for directory in _list_cache_directories():
            temporary_path = directory / f"{os.urandom(8).hex()}.tmp"
            with suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(data)
                temporary_path.replace(directory / file_name)
                break
            with suppress(OSError):
                temporary_path.unlink()
        used_files.add(directory / file_name)

    def _format_file_name(self, signature: str, target: Target) -> str:
        key = repr((self._source_key, signature, target, _describe_toolchain()))
        return f"{self._kernel_name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


@cache
def _list_cache_directories() -> list[Path]:
    """Return the directories for compiled kernels, in order of preference."""
    configured_directory = os.environ.get("NUMBA_CACHE_DIR")
    if configured_directory:
        return [Path(configured_directory, "streamscale")]
    user_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__", Path(user_directory, "streamscale")]


def list_portable_cpus() -> list[str]:
    """Return the CPU names for prebuilt kernels that this host can run, fastest first.

    The last one runs on every CPU of the architecture, which is all that a wheel's tag states.
    """
    if not llvm.get_process_triple().startswith("x86_64"):
        return ["generic"]
    features = llvm.get_host_cpu_features()
    if all(map(features.get, _X86_64_V3)):
        return ["x86-64-v3", "x86-64"]
    return ["x86-64"]


def _get_host_target() -> Target:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _get_compilation_target() -> Target:
    """Return the target that numba compiles for in this process."""
    name, features = _get_host_target()
    return os.environ.get("NUMBA_CPU_NAME", name), os.environ.get("NUMBA_CPU_FEATURES", features)


@cache
def _list_compatible_targets() -> list[Target]:
    """Return the targets whose machine code this process may load, in order of preference."""
    compilation_target = _get_compilation_target()
    portable_targets = [(name, "") for name in list_portable_cpus()]
    if compilation_target[0] == "generic":  # numba's setting for a portable cache
        return [compilation_target, portable_targets[-1]]
    if compilation_target != _get_host_target():
        return [compilation_target]
    return [portable_targets[0], compilation_target, *portable_targets[1:]]


def get_numba_version() -> str:
    """Return the installed numba's version. Machine code is loaded only under the same one."""
    return str(import_numba_module("_version").get_versions()["version"])


@cache
def _describe_toolchain() -> tuple[object, ...]:
    """Return the versions and settings that machine code depends on, for the cache key."""
    # The suffix names Python's version, ABI and platform. A wheel's tag admits either C library.
    python_abi = EXTENSION_SUFFIXES[0].replace("-musl", "-gnu")
    return __version__, get_numba_version(), python_abi, *map(os.environ.get, CODEGEN_VARIABLES)


def _describe_closure(value: Any) -> object:
    """Return a function's name and captured values, recursively, or any other value itself.

    This distinguishes the kernels that one factory function creates.
    """
    value = getattr(value, "py_func", value)
    if not hasattr(value, "__closure__"):
        return value
    captured_values = [_describe_closure(cell.cell_contents) for cell in value.__closure__ or ()]
    return value.__module__, value.__qualname__, captured_values
