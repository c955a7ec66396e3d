"""The hidden directory beside an output, where finished files wait to be committed.

A part is one finished file under a random name. A checkpoint records which parts are durable and
what they were computed from, so that an interrupted job can reuse them.
"""

import json
import uuid
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from streamscale.fast_dataclasses import fast_dataclass
from streamscale.storage.location import Location
from streamscale.storage.stores import (
    get_store,
    list_ancestor_directories,
    list_files,
    map_requests,
)

SUCCESS_FILE_NAME = "_SUCCESS"


@fast_dataclass
class Checkpoint:
    """Records that a group of parts is finished and synced. They are reused all or none."""

    keys: list[str]
    """For each part, a digest of the inputs and options that it was computed from."""
    part_names: list[str]
    result: Any = None
    """A JSON value that the writer of the parts wants back when they are reused."""

    def to_bytes(self) -> bytes:
        # The keys are a stored format, since a job may be resumed by a later release.
        document = {"keys": self.keys, "parts": self.part_names, "result": self.result}
        return json.dumps(document).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Checkpoint:
        document = json.loads(data)
        return cls(keys=document["keys"], part_names=document["parts"], result=document["result"])


@fast_dataclass
class StagingDirectory:
    """The directory `.OUTPUT.streamscale`.

    Every attempt to write a part uses a new name, so a task that runs twice does no harm.
    """

    location: Location

    @classmethod
    def from_output(cls, output: Location) -> StagingDirectory:
        return cls(output.parent / f".{output.name}.streamscale")

    @property
    def parts_directory(self) -> Location:
        return self.location / "parts"

    @property
    def checkpoints_directory(self) -> Location:
        return self.location / "receipts"  # part of the stored format

    def create_part_location(self) -> Location:
        """Return a unique location for a new part."""
        return self.parts_directory / uuid.uuid4().hex

    def write_synced_part(self, content: bytes) -> Location:
        """Write a small part that holds `content`, and sync it."""
        (part,) = self.write_unsynced_parts([content])
        self.sync_parts([part])
        return part

    def write_unsynced_parts(self, contents: Sequence[bytes | memoryview]) -> list[Location]:
        """Write a part for each of `contents`. Call `sync_parts` before saving their checkpoint."""
        store = get_store(self.location)
        directory = self.parts_directory
        name_prefix = uuid.uuid4().hex
        parts = [directory / f"{name_prefix}-{index}" for index in range(len(contents))]

        def write_part(index: int) -> None:
            store.write(parts[index], contents[index], durable=False)

        map_requests(write_part, range(len(parts)), directory)
        return parts

    def sync_parts(self, parts: Sequence[Location]) -> None:
        get_store(self.location).sync_locations(*parts)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        # If a crash loses or truncates a checkpoint, its parts are only written again.
        file = self.checkpoints_directory / checkpoint.keys[0]
        get_store(file).write(file, checkpoint.to_bytes(), durable=False)

    def save_data(self, key: str, data: bytes) -> None:
        """Store `data` under `key`, for a later run of the same job."""
        part = self.write_synced_part(data)
        self.save_checkpoint(Checkpoint([key], [part.name]))

    def locate_data(self, key: str) -> Location | None:
        """Return the part that `save_data` wrote under `key`, or None if there is none."""
        checkpoint = self._read_checkpoint(key)
        if checkpoint is None:
            return None
        part = self.parts_directory / checkpoint.part_names[0]
        return part if get_store(part).is_file(part) else None

    def recover_checkpoints(self, keys: Iterable[str] | None = None) -> list[Checkpoint]:
        """Return the checkpoints whose parts all exist, and remove every other part.

        If `keys` is passed, the checkpoints returned have only those keys, each at most once.
        """
        missing_keys = None if keys is None else set(keys)
        names = sorted(list_files(self.checkpoints_directory))
        if missing_keys is not None:
            names = [name for name in names if name in missing_keys]
        unused_part_names = set(list_files(self.parts_directory))
        checkpoints = []
        for checkpoint in map_requests(self._read_checkpoint, names, self.location):
            if checkpoint is None or not unused_part_names.issuperset(checkpoint.part_names):
                continue
            if missing_keys is not None:
                if not missing_keys.issuperset(checkpoint.keys):
                    continue
                missing_keys.difference_update(checkpoint.keys)
            checkpoints.append(checkpoint)
            unused_part_names.difference_update(checkpoint.part_names)
        unused_parts = [self.parts_directory / name for name in unused_part_names]
        map_requests(get_store(self.location).remove_file, unused_parts, self.location)
        return checkpoints

    def remove_files(self, directory: Location, paths: Collection[str]) -> None:
        """Remove the files `paths` below `directory`, then the directories that this empties."""
        store = get_store(directory)
        map_requests(store.remove_file, (directory / path for path in paths), directory)
        for ancestor in reversed(list_ancestor_directories(directory, paths)):
            store.remove_if_empty(ancestor)

    def _read_checkpoint(self, name: str) -> Checkpoint | None:
        """Return None if the checkpoint file `name` is absent or corrupt."""
        file = self.checkpoints_directory / name
        try:
            return Checkpoint.from_bytes(get_store(file).read(file))
        except FileNotFoundError, ValueError, TypeError, KeyError:
            return None
