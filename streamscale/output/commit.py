"""Replaces an output and its scaler with staged files, in idempotent steps.

Once the plan is stored in the staging directory, any later run can finish the commit:

1. The new scaler is written beside its destination, as a draft.
2. The previous output is displaced: moved into the staging directory, with a copy of its scaler.
3. The plan is renamed, to record that step 2 is done.
4. The new scaler is moved to its destination, and then the new output.

So a visible output always has the scaler that wrote it.

A local directory is replaced by one rename. In an object store, and in an incremental run, the
files are moved one by one while `_SUCCESS` is absent.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any

from streamscale.errors import ExistsError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.messages import format_option
from streamscale.storage.location import Location
from streamscale.storage.staging import SUCCESS_FILE_NAME, StagingDirectory
from streamscale.storage.stores import (
    EntryType,
    get_store,
    has_content,
    iter_file_entries,
    list_ancestor_directories,
    list_files,
    map_requests,
)

# Names in the staging directory. They are a stored format, since a later release may resume a job.
PLAN_NAME = "plan.json"
DISPLACED_PLAN_NAME = "retired.json"
"""The name of the plan once the previous output has been displaced."""
NEW_OUTPUT_NAME = "tree"
PREVIOUS_OUTPUT_NAME = "earlier"
PREVIOUS_SCALER_NAME = "earlier.scaler.json"
_ESCAPED_CHUNK_BYTES = 1 << 16


@fast_dataclass
class CommitPlan:
    """Everything that a later run needs to finish a commit."""

    job_key: str | None
    """Equal for runs that give the same result; None if that cannot be known."""
    part_by_path: dict[str, str]
    """The staged part for each path in the output. The path is "" if the output is one file."""
    scaler_path: str | None
    """The scaler's destination, without credentials."""
    scaler_data: bytes
    """The scaler file, which is ASCII."""
    overwrite: bool
    result: Any
    """The job's report as JSON, which a run that only finishes the commit returns."""
    previous_paths: list[str] = field(default_factory=list)
    """The files of the previous output to replace or remove. Nothing else is ever deleted."""
    is_partial: bool = False
    """Whether the output directory's other files stay."""

    def encode_chunks(self) -> list[bytes | memoryview]:
        """Return the plan's JSON in chunks, which share memory with `scaler_data` if they can."""
        document = {
            "job": self.job_key,
            "files": self.part_by_path,
            "scaler": self.scaler_path,
            "overwrite": self.overwrite,
            "result": self.result,
            "earlier": self.previous_paths,
            "is_partial": self.is_partial,
        }
        opening = json.dumps(document).removesuffix("}") + ', "scaler_text": "'
        scaler_view = memoryview(self.scaler_data)
        scaler_chunks = [
            _escape_json_text(scaler_view[start : start + _ESCAPED_CHUNK_BYTES])
            for start in range(0, len(scaler_view), _ESCAPED_CHUNK_BYTES)
        ]
        return [opening.encode(), *scaler_chunks, b'"}']

    @classmethod
    def from_bytes(cls, data: bytes) -> CommitPlan:
        document = json.loads(data)
        return cls(
            job_key=document["job"],
            part_by_path=document["files"],
            scaler_path=document["scaler"],
            scaler_data=document["scaler_text"].encode(),
            overwrite=document["overwrite"],
            result=document["result"],
            previous_paths=document.get("earlier", []),
            is_partial=document.get("is_partial", False),
        )

    @classmethod
    def load(cls, staging: StagingDirectory) -> CommitPlan | None:
        """Return the plan stored in `staging`, or None if no commit has started there."""
        store = get_store(staging.location)
        for name in (DISPLACED_PLAN_NAME, PLAN_NAME):
            if store.is_file(staging.location / name):
                return cls.from_bytes(store.read(staging.location / name))
        return None


def locate_scaler_draft(scaler: Location, output: Location) -> Location:
    """Return where a new scaler is staged: beside `scaler`, which may be on another disk."""
    # Interrupted jobs of previous releases have a draft under this name, so the text is fixed.
    digest = hashlib.sha256(f"({str(scaler)!a}, {str(output)!a})".encode()).hexdigest()
    return scaler.parent / f".scaler-{digest[:16]}.streamscale"


class Commit:
    """Executes `plan`. `scaler` is `plan.scaler_path` with the credentials to write there."""

    def __init__(self, plan: CommitPlan, output: Location, scaler: Location | None) -> None:
        self._plan = plan
        self._output = output
        self._scaler = scaler
        self._scaler_bytes = plan.scaler_data
        self._store = get_store(output)
        self._staging = StagingDirectory.from_output(output)
        self._plan_file = self._staging.location / PLAN_NAME
        self._displaced_plan_file = self._staging.location / DISPLACED_PLAN_NAME
        self._is_directory = "" not in plan.part_by_path
        self._is_file_by_file = self._is_directory and (plan.is_partial or not output.is_local)
        if self._is_directory:
            self._new_output = self._staging.location / NEW_OUTPUT_NAME
        else:
            self._new_output = self._staging.parts_directory / plan.part_by_path[""]

    def store_plan(self) -> None:
        """Store the plan atomically. This is the commit point: the output will be published."""
        draft = self._staging.create_part_location()
        self._store.write(draft, *self._plan.encode_chunks())
        self._store.sync_locations(self._staging.parts_directory)
        self._store.move_file(draft, self._plan_file)
        self._store.sync_locations(self._staging.location)

    def apply_plan(self, validate_output: Callable[[], object] = lambda: None) -> None:
        """Perform the remaining steps. `validate_output` raises if the output must be preserved."""
        is_displaced = self._is_present(self._displaced_plan_file)
        if is_displaced and not self._has_unpublished_files():
            return
        if self._scaler:
            self._write_scaler_draft(self._scaler)
        if is_displaced:
            self._validate_no_foreign_files()
        else:
            if self._is_directory and not self._is_file_by_file:
                self._move_parts_into(self._new_output)
            validate_output()
            self._move_previous_output_to_staging()
        if self._scaler:
            self._publish_scaler(self._scaler)
        self._publish_output()

    def is_published(self) -> bool:
        """Return whether the output and scaler exist. A user may have removed them since."""
        if not self._is_present(self._output):
            return False
        expected_paths = {*self._plan.part_by_path, SUCCESS_FILE_NAME}
        if self._is_directory and set(list_files(self._output)) != expected_paths:
            return False
        return self._scaler is None or has_content(self._scaler, self._scaler_bytes)

    def _is_present(self, location: Location) -> bool:
        return not self._store.is_absent(location)

    def _has_unpublished_files(self) -> bool:
        """Return whether a part, or the `_SUCCESS` file, has yet to appear in the output."""
        if not self._is_file_by_file:
            return self._is_present(self._new_output)
        staged_names = list_files(self._staging.parts_directory)
        if not set(self._plan.part_by_path.values()).isdisjoint(staged_names):
            return True
        if self._is_present(self._output / SUCCESS_FILE_NAME):
            return False
        return any(iter_file_entries(self._output))

    def _write_scaler_draft(self, scaler: Location) -> None:
        store = get_store(scaler)
        draft = locate_scaler_draft(scaler, self._output)
        with scaler.translate_io_errors("write"):
            exists = not store.is_absent(scaler)
            if exists and not (self._plan.overwrite or has_content(scaler, self._scaler_bytes)):
                raise create_exists_error(scaler)
            store.make_directory(scaler.parent)
            store.write(draft, self._scaler_bytes)
            store.copy_permissions(scaler, draft)

    def _validate_no_foreign_files(self) -> None:
        """Raise ExistsError if something was put at the output after the job was interrupted."""
        output = self._output
        plan = self._plan
        staged_parts = iter_file_entries(self._staging.parts_directory)
        size_by_part = {part.path: part.size for part in staged_parts}

        def is_expected_file(path: str, size: int) -> bool:
            if path not in plan.part_by_path:
                return plan.is_partial
            part_size = size_by_part.get(plan.part_by_path[path])
            if part_size is None:  # the part has been moved
                return True
            # An object store moves by copying and deleting. On Azure, a copy in progress is empty.
            return not output.is_local and size in (part_size, 0)

        output_entry = self._store.get_entry(output)
        if output_entry.entry_type is not EntryType.FILE:
            can_publish = all(
                self._is_file_by_file and is_expected_file(entry.path, entry.size)
                for entry in iter_file_entries(output)
            )
        elif self._is_directory:
            can_publish = False
        else:
            is_overwritten = plan.overwrite and self._scaler is None  # so it was never displaced
            can_publish = is_overwritten or is_expected_file("", output_entry.size)
        if not can_publish:
            raise ExistsError(
                f"something was put at {output} while an interrupted job waited to publish "
                f"there; move it away, or remove {self._staging.location} to abandon that job"
            )

    def _move_previous_output_to_staging(self) -> None:
        """Move the previous output into the staging directory, and record that this is done."""
        output = self._output
        scaler = self._scaler
        store = self._store
        if scaler and get_store(scaler).is_file(scaler):
            scaler_backup = self._staging.location / PREVIOUS_SCALER_NAME
            store.write(scaler_backup, get_store(scaler).read(scaler))
        if not self._is_file_by_file:
            store.copy_permissions(output, self._new_output)

        backup = self._staging.location / PREVIOUS_OUTPUT_NAME
        entry_type = store.get_entry_type(output)
        # A single file without a scaler needs no backup, since it replaces another atomically.
        needs_file_backup = scaler is not None or self._is_directory
        if entry_type is EntryType.DIRECTORY:
            if self._is_file_by_file or not output.is_local:
                self._move_previous_files(backup)
            else:
                store.move_file(output, backup)
        elif entry_type is EntryType.FILE and needs_file_backup:
            store.move_file(output, backup)
        store.sync_locations(output.parent)
        store.move_file(self._plan_file, self._displaced_plan_file)
        store.sync_locations(self._staging.location)

    def _move_previous_files(self, backup_directory: Location) -> None:
        """Remove `_SUCCESS`, and move the plan's `previous_paths` to `backup_directory`."""
        output = self._output
        store = self._store
        previous_paths = self._plan.previous_paths
        if previous_paths or len(self._plan.part_by_path) > 1:  # adding one file is atomic
            store.remove_file(output / SUCCESS_FILE_NAME)
            store.sync_locations(output)

        def move_to_backup(path: str) -> None:
            store.move_file(output / path, backup_directory / path)

        remaining_paths = set(previous_paths)
        if remaining_paths:
            remaining_paths.intersection_update(list_files(output))
        _make_ancestor_directories(backup_directory, remaining_paths)
        map_requests(move_to_backup, sorted(remaining_paths), output)
        changed_directories = list_ancestor_directories(output, previous_paths)
        for subdirectory in reversed(changed_directories[1:]):
            store.remove_if_empty(subdirectory)
        if output.is_local:
            store.sync_locations(*filter(self._is_present, changed_directories))

    def _publish_scaler(self, scaler: Location) -> None:
        store = get_store(scaler)
        with scaler.translate_io_errors("write"):
            _remove_hadoop_checksum(scaler)
            store.move_file(locate_scaler_draft(scaler, self._output), scaler)
            store.sync_locations(scaler.parent)

    def _publish_output(self) -> None:
        if self._is_file_by_file:
            self._move_parts_into(self._output)
        else:
            _remove_hadoop_checksum(self._output)
            self._store.move_file(self._new_output, self._output)
        self._store.sync_locations(self._output.parent)

    def _move_parts_into(self, directory: Location) -> None:
        """Move each part that is still staged to its path in `directory`, then add `_SUCCESS`.

        Raise FileNotFoundError if a part is neither staged nor at its destination.
        """
        store = self._store
        parts_directory = self._staging.parts_directory
        part_by_path = self._plan.part_by_path
        changed_directories = _make_ancestor_directories(directory, part_by_path)
        staged_names = set(list_files(parts_directory))

        def move_part(path: str) -> None:
            if part_by_path[path] in staged_names:
                store.move_file(parts_directory / part_by_path[path], directory / path)
            elif not self._is_present(directory / path):
                raise FileNotFoundError

        map_requests(move_part, part_by_path, directory)
        store.sync_locations(*changed_directories)
        if not self._is_present(directory / SUCCESS_FILE_NAME):
            store.write(directory / SUCCESS_FILE_NAME, b"")
            store.sync_locations(directory)


def create_exists_error(location: Location) -> ExistsError:
    return ExistsError(f"{location} exists; pass {format_option('overwrite', True)} to replace it")


def _escape_json_text(text: memoryview) -> bytes | memoryview:
    """Return the ASCII `text` as the content of a JSON string, without a copy if it is unchanged.

    Most of a large scaler file is base64, which needs no escapes.
    """
    escaped_text = json.dumps(str(text, "ascii"))[1:-1]
    return text if len(escaped_text) == len(text) else escaped_text.encode()


def _make_ancestor_directories(root: Location, file_paths: Iterable[str]) -> list[Location]:
    """Create and return `root` and the directories below it that contain `file_paths`."""
    store = get_store(root)
    directories = list_ancestor_directories(root, file_paths)
    for directory in directories:
        store.make_directory(directory)
    return directories


def _remove_hadoop_checksum(file: Location) -> None:
    """Remove the `.crc` file beside `file`. Hadoop and Spark reject a file that fails to match."""
    store = get_store(file)
    checksum_file = file.parent / f".{file.name}.crc"
    if file.is_local and store.is_file(checksum_file) and store.read(checksum_file, 4) == b"crc\0":
        store.remove_file(checksum_file)
