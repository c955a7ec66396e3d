"""Pooled memory arenas. Page faults on fresh memory cost more than most of the kernels do."""

from collections import defaultdict, deque

import numpy as np

from streamscale.model.array_types import Bytes

ALIGNMENT = 4096  # in bytes, as direct I/O requires
_CACHE_LINE_BYTES = 64
_PADDING_BYTES = 16  # kernels load full words, which may extend past the last byte
_POOLED_ARENA_BYTES = 64 << 20  # address space only: a page becomes resident when it is touched
_MAX_IDLE_ARENAS = 64

# An arena keeps the resident size of its largest use, so each subclass has a separate pool.
_idle_arenas: dict[type, deque[Arena]] = defaultdict(lambda: deque(maxlen=_MAX_IDLE_ARENAS))


class Arena:
    """A bump allocator that returns offsets, so that a kernel addresses all data in one array."""

    def __init__(self, capacity: int) -> None:
        self.bytes = _allocate_buffer(capacity + _PADDING_BYTES)
        self.used_bytes = 0

    @classmethod
    def acquire_from_pool(cls) -> Arena:
        """Return an idle arena of this class, or a new one."""
        try:
            return _idle_arenas[cls].pop()
        except IndexError:
            return cls(_POOLED_ARENA_BYTES)

    def release_to_pool(self) -> None:
        """Free all allocations, and make the arena reusable unless it has another capacity."""
        self.used_bytes = 0
        if len(self.bytes) == _POOLED_ARENA_BYTES + _PADDING_BYTES:
            _idle_arenas[type(self)].append(self)

    def allocate_bytes(self, size: int) -> int:
        """Reserve `size` bytes, and return their offset in `self.bytes`.

        This may reallocate `self.bytes`, which makes existing views of it stale.
        """
        offset = -(-self.used_bytes // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        if offset + size + _PADDING_BYTES > len(self.bytes):
            larger_buffer = _allocate_buffer(2 * offset + size + _PADDING_BYTES)
            larger_buffer[: self.used_bytes] = self.bytes[: self.used_bytes]
            self.bytes = larger_buffer
        self.used_bytes = offset + size
        return offset

    def append_bytes(self, data: bytes | Bytes) -> int:
        """Copy `data` into the arena, and return its offset."""
        data = np.frombuffer(data, np.uint8)
        offset = self.allocate_bytes(len(data))
        self.bytes[offset : self.used_bytes] = data
        return offset


def free_idle_arenas() -> None:
    _idle_arenas.clear()


def _allocate_buffer(size: int) -> Bytes:
    """Return `size` uninitialized bytes, aligned if large enough to be used for direct I/O."""
    if size < _POOLED_ARENA_BYTES:
        return np.empty(size, np.uint8)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + size]
