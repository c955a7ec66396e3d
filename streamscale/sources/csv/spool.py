"""A cache of parsed blocks in an unlinked temporary file, which no crash can leave behind."""

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from streamscale.columnar.compact import CODE_TYPE

_MAX_FREE_SPACE_FRACTION = 0.25
_WRITE_BUFFER_BYTES = 1 << 20
_TEXT_TYPES = (pa.string(), pa.dictionary(CODE_TYPE, pa.string()))


class _SpoolFile:
    """A temporary file. The spools of one thread share it, so that few files are open."""

    def __init__(self) -> None:
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        self.capacity = int(_MAX_FREE_SPACE_FRACTION * free_bytes)
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()

    def write_block(self, block: pa.RecordBatch) -> tuple[int, int] | None:
        """Append `block`, and return its offset and size, or None if there is no space."""
        with self._lock, suppress(OSError):
            if self.file.tell() < self.capacity:
                offset = self.file.seek(-self.file.tell() % mmap.ALLOCATIONGRANULARITY, os.SEEK_CUR)
                # Unlike a Python file, this stream is written without the GIL.
                file = pa.OSFile(os.dup(self.file.fileno()), "w")
                with (
                    pa.BufferedOutputStream(file, _WRITE_BUFFER_BYTES) as stream,
                    pa.ipc.new_stream(stream, block.schema) as writer,
                ):
                    writer.write(block)
                return offset, self.file.tell() - offset
        self.capacity = 0
        return None

    def __del__(self) -> None:
        with suppress(OSError, AttributeError):  # `__init__` may have failed
            self.file.close()


_file_by_thread = weakref.WeakValueDictionary[tuple[int, int], _SpoolFile]()


class Spool:
    """The blocks of one text file, which any number of threads write and then read.

    It only saves a second parse, so it disables itself on any I/O error.
    """

    def __init__(self) -> None:
        self._byte_range_by_index: dict[int, tuple[int, int]] = {}
        self.omitted_names: set[str] = set()
        """The columns that are not stored from now on, since the job should not read them."""
        self._converted_names: set[str] = set()
        """The columns that are no longer text in some block."""
        self._spool_file: _SpoolFile | None = None
        thread_key = (os.getpid(), threading.get_ident())
        with suppress(OSError):
            self._spool_file = _file_by_thread.get(thread_key) or _SpoolFile()
            _file_by_thread[thread_key] = self._spool_file

    def write_block(self, index: int, block: pa.RecordBatch) -> None:
        if self.omitted_names:
            block = block.drop_columns(list(self.omitted_names))
        spool_file = self._spool_file
        byte_range = spool_file.write_block(block) if spool_file else None
        if byte_range is None:
            self._spool_file = None
            return
        self._byte_range_by_index[index] = byte_range
        self._converted_names.update(
            [field.name for field in block.schema if field.type not in _TEXT_TYPES]
        )

    def can_replay(self, schema: pa.Schema) -> bool:
        """Return whether all blocks were stored, with the original text of each string column.

        Later rows may show that a column is text after earlier blocks were parsed as numbers.
        """
        text_names = {field.name for field in schema if field.type == pa.string()}
        return self._spool_file is not None and text_names.isdisjoint(self._converted_names)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # another process parses the text again

    def iter_blocks(self, indices: Iterable[int]) -> Iterator[pa.RecordBatch]:
        """Map one block at a time, so that unread columns cost nothing and memory is released."""
        assert self._spool_file
        for index in indices:
            offset, size = self._byte_range_by_index[index]
            descriptor = self._spool_file.file.fileno()
            mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, offset=offset)
            yield from pa.ipc.open_stream(pa.py_buffer(mapping))
