"""Kernels that make the system calls for many small local files or reads, on Linux.

Python releases and reacquires the GIL around each call, and threads then take turns at that
instead of working. These kernels report no errors: a file that fails is marked, and the caller
repeats the operation in Python.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from streamscale.jit.compiler import intrinsic, kernel
from streamscale.model.array_types import Bytes, Ints, Records

# The fields of `struct statx` that are used. Unlike `struct stat`, it has one layout everywhere.
_STATX_FIELDS = {
    "mask": (np.uint32, 0x00),
    "inode": (np.uint64, 0x20),
    "size": (np.int64, 0x28),
    "changed_seconds": (np.int64, 0x60),
    "changed_nanoseconds": (np.uint32, 0x68),
    "modified_seconds": (np.int64, 0x70),
    "modified_nanoseconds": (np.uint32, 0x78),
}
_STATX_BYTES = 0x100
_STATX = np.dtype(
    {
        "names": list(_STATX_FIELDS),
        "formats": [field_type for field_type, _ in _STATX_FIELDS.values()],
        "offsets": [offset for _, offset in _STATX_FIELDS.values()],
        "itemsize": _STATX_BYTES,
    }
)
_STATX_MASK = 0x40 | 0x80 | 0x100 | 0x200  # STATX_MTIME, STATX_CTIME, STATX_INO and STATX_SIZE
_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000

type FileStatus = tuple[int, int, int, int]
"""A file's size, modification time and change time in nanoseconds, and inode number."""


def read_statuses(paths: Sequence[str]) -> list[FileStatus | None]:
    """Return the status of the file at each of `paths`, or None for one that failed."""
    statuses = np.zeros(len(paths), _STATX)
    _stat_files(*_encode_paths(paths), statuses)
    return _decode_statuses(statuses)


def read_tails(paths: Sequence[str], out: Bytes, bounds: Ints) -> list[FileStatus | None]:
    """Read the end of file `i`, or all of it if that fits, into `out[bounds[i] : bounds[i + 1]]`.

    Return each file's status from before the read, or None for one that failed.
    """
    statuses = np.zeros(len(paths), _STATX)
    _read_file_tails(*_encode_paths(paths), os.O_RDONLY | os.O_CLOEXEC, statuses, out, bounds)
    return _decode_statuses(statuses)


@cache
def is_supported() -> bool:
    """Return whether this platform can run the other functions of this module."""
    return sys.platform == "linux" and sys.maxsize > 2**32 and hasattr(ctypes.CDLL(None), "statx")


def _encode_paths(paths: Sequence[str]) -> tuple[Bytes, Ints]:
    """Return an empty C string followed by one for each path, and the offsets of their ends."""
    strings = np.frombuffer(os.fsencode("\0".join(["", *paths, ""])), np.uint8)
    terminators = np.flatnonzero(strings == 0)
    if len(terminators) != len(paths) + 1:
        raise ValueError("a path contains a null byte")
    return strings, terminators


def _decode_statuses(statuses: Records) -> list[FileStatus | None]:
    return [
        (size, modified * 10**9 + modified_ns, changed * 10**9 + changed_ns, inode)
        if mask & _STATX_MASK == _STATX_MASK
        else None
        for mask, inode, size, changed, changed_ns, modified, modified_ns in statuses.tolist()
    ]


def _declare_c_function(name: str, result_bits: int) -> Any:
    """Return an intrinsic that calls the C library's `name` with a tuple of integers and arrays.

    Each argument fills a 64-bit register, so the parameters' own widths do not matter.
    """

    def call_function(typing_context: Any, arguments: Any) -> Any:
        from llvmlite import ir
        from numba.core import cgutils, types

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            word_type = ir.IntType(64)
            words = []
            items = cgutils.unpack_tuple(builder, values[0])
            for item_type, item in zip(arguments, items, strict=True):
                if isinstance(item_type, types.Array):
                    array = context.make_array(item_type)(context, builder, item)
                    words.append(builder.ptrtoint(array.data, word_type))
                else:
                    words.append(context.cast(builder, item, item_type, types.int64))
            function_type = ir.FunctionType(ir.IntType(result_bits), [word_type] * len(words))
            function = cgutils.get_or_insert_function(builder.module, function_type, name)
            return builder.sext(builder.call(function, words), word_type)

        return types.int64(arguments), generate_code

    return intrinsic(call_function)


_call_open = _declare_c_function("open", 32)
_call_close = _declare_c_function("close", 32)
_call_statx = _declare_c_function("statx", 32)
_call_pread = _declare_c_function("pread", 64)


@kernel
def read_ranges(descriptor: int, starts: Ints, sizes: Ints, out: Bytes) -> bool:
    """Fill `out` with `sizes[i]` bytes from each offset `starts[i]`. Return False on failure."""
    for i in range(len(starts)):
        if _call_pread((descriptor, out, sizes[i], starts[i])) != sizes[i]:
            return False
        out = out[sizes[i] :]
    return True


@kernel
def _stat_files(paths: Bytes, terminators: Ints, statuses: Records) -> None:
    for i in range(len(statuses)):
        _call_statx((_AT_FDCWD, paths[terminators[i] + 1 :], 0, _STATX_MASK, statuses[i:]))


@kernel
def _read_file_tails(
    paths: Bytes, terminators: Ints, open_flags: int, statuses: Records, out: Bytes, bounds: Ints
) -> None:
    for i in range(len(statuses)):
        descriptor = _call_open((paths[terminators[i] + 1 :], open_flags, 0))
        if descriptor < 0:
            continue
        _call_statx((descriptor, paths, _AT_EMPTY_PATH, _STATX_MASK, statuses[i:]))
        status = statuses[i]
        tail = out[bounds[i] : bounds[i + 1]][: status.size]
        if _call_pread((descriptor, tail, len(tail), status.size - len(tail))) != len(tail):
            status.mask = 0
        _call_close((descriptor,))
