"""The exceptions that a user can cause. Each also derives from the matching built-in exception."""

from collections.abc import Iterator
from contextlib import contextmanager


class StreamscaleError(Exception):
    """The base class of every exception that streamscale raises deliberately."""


class OptionError(StreamscaleError, ValueError):
    """An option, or a combination of options, is invalid."""


class DataError(StreamscaleError, ValueError):
    """The data cannot be scaled with the requested options."""


class ColumnError(DataError, KeyError):
    """A requested column does not exist."""

    __str__ = DataError.__str__  # KeyError would quote the message


class FormatError(DataError):
    """A file is corrupt, has another format, or exceeds a documented limit."""


class UnsupportedError(StreamscaleError, TypeError):
    """An option name or the type of an argument is not supported."""


class MissingExtraError(StreamscaleError, ImportError):
    """A feature requires an optional package that is not installed."""


class StorageError(StreamscaleError, OSError):
    """Reading or writing failed. The same job may succeed later."""


class NotFoundError(StorageError, FileNotFoundError):
    """A source or a scaler file does not exist."""


class ExistsError(StorageError, FileExistsError):
    """An output already exists."""


class ClusterError(StreamscaleError, RuntimeError):
    """The workers cannot run the job."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Raise a MissingExtraError that names `extra` if an import in the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed; install streamscale with its [{extra}] extra"
        ) from error
