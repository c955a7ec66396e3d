"""A text file as chunks of UTF-8 bytes, or more slowly as rows with their line numbers."""

import codecs
import csv
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.columnar.numbers import allocate_array
from streamscale.errors import FormatError
from streamscale.execution.workers import report_progress
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option
from streamscale.model.array_types import Bytes
from streamscale.sources.csv import CODECS
from streamscale.storage.block_digests import BlockDigests, hash_blocks
from streamscale.storage.location import Location
from streamscale.tuning import get_tuning

MAX_ROW_BYTES = 1 << 20
SPACE = "space"
"""The separator that stands for any run of spaces and tabs."""

_TYPICAL_MAX_LINE_BYTES = 16 << 10
_DIRECTORY_OR_HIDDEN_NAME = re.compile(r"(^|/)(\.[^/]*)?$")


class Row(NamedTuple):
    line: int
    """The number of its first line, starting at 1."""
    last_line: int
    fields: list[str]

    def get_field(self, index: int) -> str:
        """Return a field without surrounding whitespace; empty if the row omits it."""
        return self.fields[index].strip() if index < len(self.fields) else ""


def format_skip_lines(first: int, last: int) -> str:
    """Return the option that skips the lines from `first` to `last`."""
    return format_option("skip_lines", f"{first}-{last}" if last > first else first)


def get_delimiter(separator: str) -> str:
    """Return the character that a CSV parser is given for `separator`, which may be `SPACE`."""
    return " " if separator == SPACE else separator


@fast_dataclass
class TextFile:
    location: Location
    encoding: str
    skipped_lines: Sequence[range]
    """The numbers of the lines to omit, starting at 1."""

    @property
    def is_verbatim(self) -> bool:
        """Whether its stored bytes are its text, without decompression or transcoding."""
        return self.encoding == "utf-8" and self._suffix not in (".zip", *CODECS)

    @property
    def last_skipped_line(self) -> int:
        return max((lines[-1] for lines in self.skipped_lines), default=0)

    @property
    def _suffix(self) -> str:
        return posixpath.splitext(self.location.key)[1].lower()

    def iter_chunks(self, chunk_bytes: int, digests: BlockDigests | None = None) -> Iterator[Bytes]:
        """Yield about `chunk_bytes` of complete lines at a time, without the skipped lines.

        `digests` receives those of the blocks of a verbatim file.
        """
        last_skipped_line = self.last_skipped_line
        first_line = 1
        for chunk in self._iter_raw_chunks(chunk_bytes, digests):
            if first_line <= last_skipped_line:
                lines = chunk.tobytes().splitlines(keepends=True)
                retained_text = bytearray().join(
                    line
                    for number, line in enumerate(lines, first_line)
                    if number > last_skipped_line or not self._is_skipped(number)
                )
                chunk = np.frombuffer(retained_text, np.uint8)
                first_line += len(lines)
            yield chunk

    def iter_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each line that is not skipped."""
        chunks = self._iter_raw_chunks(get_tuning().csv_first_read_bytes)
        lines = (line for chunk in chunks for line in chunk.tobytes().splitlines())
        with self._translate_errors():
            for number, line in enumerate(lines, 1):
                if number == 1 and 4 * line.count(0) > len(line):  # UTF-16 without a BOM
                    raise UnicodeError
                if not self._is_skipped(number):
                    yield number, line.decode()

    def iter_rows(
        self, lines: Iterable[tuple[int, str]], separator: str, escape: str | None
    ) -> Iterator[Row]:
        """Parse `lines` from `iter_lines`, and yield the rows that are not blank."""
        line_numbers: list[int] = []  # those that the parser has consumed for the current row

        def iter_parser_input() -> Iterator[str]:
            for number, line in lines:
                line_numbers.append(number)
                if separator == SPACE:
                    line = line.replace("\t", " ").strip(" ")
                yield line + "\n"

        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        reader = csv.reader(
            iter_parser_input(),
            delimiter=get_delimiter(separator),
            escapechar=escape,
            skipinitialspace=separator == SPACE,
            strict=True,
        )
        try:
            for fields in reader:
                if "".join(fields).strip():
                    yield Row(line_numbers[0], line_numbers[-1], fields)
                line_numbers.clear()
        except csv.Error as error:
            line = line_numbers[0]
            raise self.create_line_error(
                line,
                "a quote is not closed at the end of its field; correct it, or give "
                f"{format_skip_lines(line, line)}",
            ) from error

    def create_line_error(self, line: int, message: str) -> FormatError:
        return FormatError(f"{self.location}, line {line}: {message}")

    def _is_skipped(self, line: int) -> bool:
        return any(line in lines for lines in self.skipped_lines)

    def _iter_raw_chunks(
        self, chunk_bytes: int, digests: BlockDigests | None = None
    ) -> Iterator[Bytes]:
        """Yield all lines as UTF-8, in chunks that end at line breaks. The first chunk is small."""
        with self._translate_errors(), ExitStack() as stack:
            stream = pa.transcoding_input_stream(self._open_stream(stack), self.encoding, "utf-8")
            read_size = get_tuning().csv_first_read_bytes
            offset = 0
            partial_line = np.empty(0, np.uint8)
            while True:
                report_progress(0)
                chunk = _append_from_stream(partial_line, stream, read_size)
                new_bytes = chunk[len(partial_line) :]
                is_last = len(new_bytes) < read_size
                if digests is not None and self.is_verbatim:
                    # Only a file size equal to this range's end completes a short last block.
                    min_file_size = offset + len(new_bytes) + (not is_last)
                    hash_blocks(digests, new_bytes, offset, min_file_size)
                if offset == 0 and chunk[:3].tobytes() == codecs.BOM_UTF8:
                    chunk = chunk[3:]
                if is_last:
                    yield chunk
                    return
                end = _find_last_line_end(chunk)
                partial_line = chunk[end:].copy()
                if len(partial_line) > MAX_ROW_BYTES:
                    raise FormatError(f"{self.location} has a row of over 1 MiB; shorten it")
                yield chunk[:end]
                offset += read_size
                read_size = chunk_bytes

    def _open_stream(self, stack: ExitStack) -> Any:
        """Return a pyarrow stream of the decompressed bytes, which `stack` will close."""
        filesystem = self.location.filesystem
        key = self.location.key
        suffix = self._suffix
        if suffix != ".zip":
            return stack.enter_context(filesystem.open_input_stream(key, CODECS.get(suffix)))
        archive = zipfile.ZipFile(stack.enter_context(filesystem.open_input_file(key)))
        names = [name for name in archive.namelist() if not _DIRECTORY_OR_HIDDEN_NAME.search(name)]
        if len(names) != 1:
            raise FormatError(f"{self.location} holds {len(names)} files and not one; unpack it")
        try:
            return pa.PythonFile(archive.open(names[0]), "r")
        except RuntimeError as error:  # a password, or an unsupported codec
            raise FormatError(f"cannot read {self.location}: {error}; unpack it") from error

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise decoding and decompression errors as `FormatError`, with the file's name."""
        with self.location.translate_io_errors("read"):
            try:
                yield
            except UnicodeError as error:
                raise FormatError(
                    f"{self.location} is not {self.encoding} text; "
                    f"name its encoding with {format_option('encoding')}, such as cp1252 or utf-16"
                ) from error
            except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                if isinstance(error, OSError) and not _is_decompression_error(error):
                    raise
                raise FormatError(f"{self.location} is damaged: {error}") from error


def _append_from_stream(prefix: Bytes, stream: Any, size: int) -> Bytes:
    """Return `prefix` followed by `size` bytes of `stream`, or by all that it has left."""
    # Buffers of equal size are reused by the memory pool, and so cause no page faults.
    buffer = allocate_array(max(len(prefix), _TYPICAL_MAX_LINE_BYTES) + size, dtype=np.uint8)
    stop = len(prefix)
    buffer[:stop] = prefix
    buffer = buffer[: stop + size]
    while stop < len(buffer) and (byte_count := stream.readinto(buffer[stop:])):
        stop += byte_count
    return buffer[:stop]


def _find_last_line_end(chunk: Bytes) -> int:
    """Return the offset after the last line break, or 0 if there is none."""
    for start in (max(len(chunk) - _TYPICAL_MAX_LINE_BYTES, 0), 0):
        tail = chunk[start:].tobytes()
        # A final CR is no line end here, since it may be the first half of CRLF.
        if end := tail.rfind(b"\n") + 1 or tail.rfind(b"\r", 0, -1) + 1:
            return start + end
    return 0


def _is_decompression_error(error: OSError) -> bool:
    """Tell a damaged archive from a failed disk, for both of which pyarrow raises `OSError`."""
    return not error.errno and bool(re.search("(?i)compress|inflate", str(error)))
