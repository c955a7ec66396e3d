"""The entries by which a scaler recognizes the files that it has counted."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from urllib.parse import parse_qsl

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.model.digests import compute_digest

NAME_DIGEST_LENGTH = 12
TAIL_DIGEST_LENGTH = 16
UNHASHED = "unhashed"
"""The content digest of an object in a store that the fit did not download whole."""
_VERSION_2_NULL = "\0"

type PartitionValues = Mapping[str, str | None]


@fast_dataclass(slots=True)
class CountedFile:
    """One counted file. Every name in it is a digest."""

    content_digest: str = ""
    """Empty in an entry of scaler-file version 1 or 2."""
    size: int = 0
    row_count: int = 0
    """The number of its rows that were counted."""
    tag_digest: str = ""
    """A digest of its location and version tag. While that is equal, the file is not read."""
    path_digest: str = ""
    """A digest of its path below the source."""
    partitions: Mapping[str, str] = field(default_factory=dict)
    """The keys that are below the source or that the fit reads, and their values."""
    filter_digest: str = ""
    table_state: str = ""
    is_scaled: bool = False
    is_expired: bool = False
    """Whether an update has accepted that the file is no longer in the source."""
    tail_digest: str = ""
    """Used only for comparisons with entries of version 2."""
    version_2_checksum: str = ""
    """`SELECTION.VALUES`: digests of which rows and columns were read, and of their values."""
    version_1_digest: str = ""
    """Used only for comparisons with entries of version 1."""
    location_digest: str = ""
    """A digest of its absolute location, by which an update detects that it was replaced."""

    @classmethod
    def parse(cls, entry: str) -> CountedFile:
        """Decode an entry of a scaler file's list `files`, in any version of the format."""
        if entry.count(" ") == 5:
            return cls._parse_version_2(entry)
        if ":" not in entry:
            return cls(version_1_digest=entry)
        stored = defaultdict(str, _parse_pairs(entry, ",", ":"))
        return cls(
            content_digest=stored["content"],
            size=int(stored["size"] or 0),
            row_count=int(stored["rows"] or 0),
            tag_digest=stored["tag"],
            path_digest=stored["path"],
            partitions=_parse_pairs(stored["partitions"], "/", "="),
            filter_digest=stored["filter"],
            table_state=stored["table"],
            is_scaled=bool(stored["scaled"]),
            is_expired=bool(stored["expired"]),
            tail_digest=stored["tail"],
            version_2_checksum=stored["v2"],
            version_1_digest=stored["v1"],
            location_digest=stored["location"],
        )

    @classmethod
    def _parse_version_2(cls, entry: str) -> CountedFile:
        tail_digest, selection, checksum, _, state, query = entry.split(" ")
        partitions: dict[str, str | None] = {}
        for key, value in parse_qsl(query, keep_blank_values=True, errors="surrogateescape"):
            partitions[key] = None if value == _VERSION_2_NULL else value
        return cls(
            partitions=digest_partitions(partitions),
            is_scaled=state == "scaled",
            tail_digest=tail_digest[:TAIL_DIGEST_LENGTH],
            version_2_checksum=f"{selection}.{checksum}",
            version_1_digest=compute_version_1_digest(tail_digest, partitions),
        )

    def encode(self) -> str:
        """Return the entry for a scaler file: `key:value` pairs, without the empty ones."""
        partitions = "/".join(f"{key}={value}" for key, value in sorted(self.partitions.items()))
        stored = {
            "content": self.content_digest,
            "size": self.size,
            "rows": self.row_count,
            "tag": self.tag_digest,
            "path": self.path_digest,
            "location": self.location_digest,
            "partitions": partitions,
            "filter": self.filter_digest,
            "table": self.table_state,
            "scaled": int(self.is_scaled),
            "expired": int(self.is_expired),
            "tail": self.tail_digest,
            "v2": self.version_2_checksum,
            "v1": self.version_1_digest,
        }
        return ",".join(f"{key}:{value}" for key, value in stored.items() if value)

    def has_same_content(self, other: CountedFile) -> bool:
        """Compare by the strongest digest that both entries have."""
        if {self.content_digest, other.content_digest}.isdisjoint({"", UNHASHED}):
            return self.content_digest == other.content_digest
        if not (self.tail_digest and other.tail_digest):
            return self.version_1_digest == other.version_1_digest
        selection, _, values = self.version_2_checksum.partition(".")
        other_selection, _, other_values = other.version_2_checksum.partition(".")
        has_other_values = selection == other_selection and values != other_values
        return self.tail_digest == other.tail_digest and not has_other_values

    def is_outside_partition(self, partitions: Mapping[str, str]) -> bool:
        """Return whether a key has another value here, which makes equal bytes other rows."""
        return any(partitions.get(key, value) != value for key, value in self.partitions.items())


class CountedFileIndex:
    """Entries that can be searched by content."""

    def __init__(self, files: Iterable[CountedFile] = ()) -> None:
        self._files: list[CountedFile] = []
        self._indexes_by_digest: dict[str, list[int]] = defaultdict(list)
        self.extend(files)

    def extend(self, files: Iterable[CountedFile]) -> None:
        for file in files:
            for digest in _list_digests(file):
                self._indexes_by_digest[digest].append(len(self._files))
            self._files.append(file)

    def find_same_content(self, file: CountedFile) -> dict[int, CountedFile]:
        """Return the entries with the content of `file`, by their index in insertion order."""
        matches = {}
        for digest in _list_digests(file):
            for index in self._indexes_by_digest.get(digest, ()):
                if self._files[index].has_same_content(file):
                    matches[index] = self._files[index]
        return matches

    def has_duplicate(self, file: CountedFile) -> bool:
        """Return whether an entry has the content of `file`, and is in no other partition."""
        matches = self.find_same_content(file).values()
        return any(not match.is_outside_partition(file.partitions) for match in matches)


def parse_entries(entries: Iterable[str]) -> list[CountedFile]:
    return [CountedFile.parse(entry) for entry in sorted(entries)]


def encode_entries(files: Iterable[CountedFile]) -> frozenset[str]:
    return frozenset(file.encode() for file in files)


def remove_locations(entries: Iterable[str]) -> frozenset[str]:
    """Return entries that are equal for fits on copies of the same files."""
    files = parse_entries(entries)
    return encode_entries(
        replace(file, tag_digest="", path_digest="", location_digest="", version_1_digest="")
        for file in files
    )


def digest_name(name: str | None) -> str:
    return compute_digest(name, NAME_DIGEST_LENGTH)


def digest_partitions(partitions: PartitionValues) -> dict[str, str]:
    return {digest_name(key): digest_name(value) for key, value in partitions.items()}


def compute_version_1_digest(tail_digest: str, partitions: PartitionValues) -> str:
    """Return the entry that release 0.1.0 stored. Its formula cannot change."""
    text = f"{tail_digest} {sorted(partitions.items(), key=str)}"
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:20]


def _list_digests(file: CountedFile) -> list[str]:
    """Return the digests under which `CountedFileIndex` stores `file`."""
    digests = (file.content_digest, file.tail_digest, file.version_1_digest)
    return [digest for digest in digests if digest not in ("", UNHASHED)]


def _parse_pairs(text: str, item_separator: str, key_separator: str) -> dict[str, str]:
    """Parse a `text` such as "a=1/b=2", where `item_separator` is "/" and `key_separator` "="."""
    pairs = (item.partition(key_separator) for item in text.split(item_separator) if item)
    return {key: value for key, _, value in pairs}
