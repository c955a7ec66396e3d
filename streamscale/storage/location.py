"""The address of a file or directory, on this machine or in an object store."""

import os
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from streamscale.errors import NotFoundError, OptionError, StorageError, StreamscaleError
from streamscale.options.type_checks import is_instance
from streamscale.tuning import get_tuning

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

type PathLike = str | os.PathLike[str]

# urlsplit cannot be used: a secret may contain "/" or "@", and a glob may contain "?".
_URI_PATTERN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]+)://"
    # `hdfs://host:8020/a@b` has a port, but a bucket has none.
    r"(?:(?P<user_info>(?:(?<=s3://)|(?![^/@:]*:\d+/))[^/@:]*:[^@]*(?:@[^/]*)?|[^/]*)@)?"
    r"(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=.*)?",
    re.IGNORECASE | re.DOTALL,
)
_LOCAL_SCHEMES = ("file", "fsspec+file", "fsspec+local")
_SECRET_PARAMETER_PATTERN = re.compile(r"[?&](?:sig|client_secret)=([^&]+)")
_REQUEST_FAILURE_PATTERN = re.compile(r"AWS Error|Azure Error|google::cloud::Status")
_GCS_RETRY_SECONDS = 30  # the default is 15 minutes


@dataclass(frozen=True, order=True, slots=True)
class Location:
    """A local path or a URI. `str` and `repr` never show credentials or endpoint settings."""

    path: str
    """Absolute, with forward slashes. In an object store, it is relative to the bucket or host."""
    store: str = ""
    """The scheme and bucket, such as `s3://bucket`. Empty for a local path."""
    uri: str = field(default="", repr=False, compare=False)
    """`store` with its credentials and query parameters."""

    @classmethod
    def parse(cls, text: PathLike) -> Location:
        """Parse a URI, or a local path, which may be relative or begin with `~`."""
        text = os.fspath(text)
        if not text:
            raise OptionError("a path is empty")
        uri_match = _URI_PATTERN.fullmatch(text)
        if uri_match is None:
            return cls(_normalize_local_path(os.path.expanduser(text)))
        if uri_match["scheme"].lower() in _LOCAL_SCHEMES:
            return cls(_normalize_local_path(_decode_file_uri_path(uri_match["path"])))
        return cls._from_uri_parts(**uri_match.groupdict(""))

    @classmethod
    def _from_uri_parts(
        cls, scheme: str, user_info: str, host: str, path: str, query: str
    ) -> Location:
        scheme = scheme.lower()
        user_info = quote(unquote(user_info), safe=":")
        public_user_info = ""
        if scheme.startswith("abfs"):
            public_user_info = user_info.partition(":")[0]  # an account or container name
            # After a blob endpoint or an emulator's address, the path begins with the container.
            if re.search("[.:]", host) and not host.endswith(".dfs.core.windows.net"):
                container, slash, blob_path = path.removeprefix("/").partition("/")
                host = f"{host}/{container}"
                path = slash + blob_path
        return cls(
            path=path.rstrip("/"),
            store=_format_store_uri(scheme, public_user_info, host),
            uri=_format_store_uri(scheme, user_info, host) + query,
        )

    def __str__(self) -> str:
        return self.store + self.path

    def __truediv__(self, relative_path: str) -> Location:
        if not relative_path:
            return self
        return Location(f"{self.path.rstrip('/')}/{relative_path}", self.store, self.uri)

    @property
    def is_local(self) -> bool:
        return not self.store

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        if self.is_local:
            return Location(os.path.dirname(self.path))
        return Location(self.path.rpartition("/")[0], self.store, self.uri)

    @property
    def filesystem(self) -> FileSystem:
        filesystem, _ = _open_filesystem(self.uri, os.getpid())
        return filesystem

    @property
    def key(self) -> str:
        """The path to pass to the methods of `filesystem`, which includes the bucket."""
        _, root_key = _open_filesystem(self.uri, os.getpid())
        return root_key + self.path

    def resolve_links(self) -> Location:
        """Return this location with all symbolic links resolved."""
        if not self.is_local:
            return self
        return Location(os.path.realpath(self.path).replace(os.sep, "/"))

    def get_identity(self) -> Hashable:
        """Return a value that is equal for all locations of the same file or directory.

        It sees through links, second mounts, case-insensitive names and different forms of a URI.
        """
        if self.is_local:
            with suppress(OSError):
                status = os.stat(self.path)
                if status.st_ino:
                    return status.st_dev, status.st_ino
            return self.resolve_links()
        azure_match = re.match(r"abfss?://(?:.*@)?(\w+)\.\w+\.core\.|abfss?://(\w+)@", self.store)
        azure_account = azure_match and (azure_match[1] or azure_match[2])
        return self.filesystem.type_name, azure_account, self.key

    def contains_location(self, other: Location) -> bool:
        """Return whether `other` is this location or is below it, comparing the paths as text."""
        return f"{other}/".startswith(str(self).rstrip("/") + "/")

    def relative_to(self, directory: Location) -> str:
        return self.path.removeprefix(directory.path).lstrip("/")

    @contextmanager
    def translate_io_errors(self, action: str) -> Iterator[None]:
        """Reraise an I/O error as "cannot `action` <this location>: ...", without credentials."""
        try:
            yield
        except StreamscaleError:
            raise
        except Exception as error:
            is_arrow_error = not self.is_local and is_instance(error, "pyarrow", "ArrowException")
            if not (is_arrow_error or isinstance(error, OSError)):
                raise
            if not self.is_local:
                _remove_secrets(error, _extract_secrets(self.uri))
            if isinstance(error, FileNotFoundError):
                raise NotFoundError(f"cannot {action} {self}: it does not exist") from error
            reason = str(getattr(error, "strerror", None) or error).strip().partition("\n")[0]
            if isinstance(error, ValueError):
                raise OptionError(f"cannot {action} {self}: {reason}") from error
            storage_error = StorageError(f"cannot {action} {self}: {reason}")
            storage_error.errno = getattr(error, "errno", None)
            raise storage_error from error


def remove_credentials(text: str) -> str:
    """Remove the credentials from every URI in `text`, such as a library's error message."""
    return re.sub(r"\w[\w+]+://[^\s'\")]+", lambda uri: str(Location.parse(uri[0])), text)


def is_store_failure(error: BaseException) -> bool:
    """Return whether I/O failed. pyarrow raises the same OSError for a corrupt file."""
    return bool(getattr(error, "errno", None) or _REQUEST_FAILURE_PATTERN.search(str(error)))


def _extract_secrets(uri: str) -> set[str]:
    """Return the password and the tokens in `uri`: as written, percent-decoded and re-encoded."""
    raw_secrets = _SECRET_PARAMETER_PATTERN.findall(uri)
    uri_match = _URI_PATTERN.fullmatch(uri)
    if uri_match and uri_match["user_info"]:
        raw_secrets.append(uri_match["user_info"].partition(":")[2])
    secrets = set()
    for secret in filter(None, raw_secrets):
        decoded_secret = unquote(secret)
        secrets |= {secret, decoded_secret, quote(decoded_secret, safe="")}
    return secrets


def _remove_secrets(error: BaseException | None, secrets: set[str]) -> None:
    """Remove `secrets` in place from `error` and its causes, which a traceback prints too."""

    def mask_text(value: object) -> object:
        if not isinstance(value, str):
            return value
        for secret in secrets:
            value = value.replace(secret, "...")
        return remove_credentials(value)

    while error:
        error.args = tuple(map(mask_text, error.args))
        if isinstance(error, OSError) and error.strerror:
            error.strerror = str(mask_text(error.strerror))
        error = error.__cause__ or error.__context__


def _format_store_uri(scheme: str, user_info: str, host: str) -> str:
    if user_info:
        return f"{scheme}://{user_info}@{host}"
    return f"{scheme}://{host}"


def _decode_file_uri_path(uri_path: str) -> str:
    path = unquote(uri_path)
    has_drive = os.path.splitdrive(path[1:])[0]  # as in file:///C:/x
    return path[1:] if has_drive else path


def _normalize_local_path(path: str) -> str:
    """Return `path` as an absolute path with forward slashes."""
    if ".." in path:
        # `link/..` is the parent of the link's target, which `abspath` does not know.
        head, dots, tail = (path + "/").rpartition("../")
        if dots and (not head or head.endswith("/")):
            path = os.path.join(os.path.realpath(head + dots), tail)
    return os.path.abspath(path).replace(os.sep, "/")


@cache
def _open_filesystem(uri: str, process_id: int) -> tuple[FileSystem, str]:
    """Return the client for the store at `uri`, and the key of the store's root.

    `process_id` is only a cache key, since connections do not survive a fork.
    """
    import pyarrow as pa
    from pyarrow import fs

    if not uri:
        return fs.LocalFileSystem(), ""
    if uri.startswith(("gs:", "gcs:")) and "retry_limit_seconds=" not in uri:
        separator = "&" if "?" in uri else "?"
        uri += f"{separator}retry_limit_seconds={_GCS_RETRY_SECONDS}"
    # pyarrow's error repeats the URI with its credentials, so it must not become a `__context__`.
    with suppress(pa.ArrowException, ValueError, ImportError):
        filesystem, root_key = fs.FileSystem.from_uri(uri)
        if filesystem.type_name == "s3":
            filesystem = _configure_s3_client(filesystem)
        return filesystem, root_key.rstrip("/")
    raise OptionError(
        f"cannot open {Location.parse(uri)}: pyarrow.fs does not know this scheme or one of the "
        "URI's settings, or lacks a package for it"
    )


def _configure_s3_client(filesystem: FileSystem) -> FileSystem:
    """Return a copy of `filesystem` with the settings that a URI cannot express."""
    from pyarrow import fs

    _, (settings,) = filesystem.__reduce__()  # only pickling exposes a client's settings
    # The backoff doubles from 50 ms, so ten attempts take about half a minute.
    settings["retry_strategy"] = fs.AwsDefaultS3RetryStrategy(get_tuning().s3_max_attempts)
    settings["allow_delayed_open"] = True  # a small object then takes one request, not three
    return fs.S3FileSystem(**settings)
