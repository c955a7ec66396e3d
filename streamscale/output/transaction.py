"""Atomic outputs: locking, recovery of an interrupted commit, validation and cleanup."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from streamscale.errors import ExistsError, OptionError, StorageError, StreamscaleError
from streamscale.fast_dataclasses import fast_dataclass
from streamscale.output import commit
from streamscale.output.commit import Commit, CommitPlan
from streamscale.storage.location import Location
from streamscale.storage.locks import LOCK_NAME, LockCheck, lock_output
from streamscale.storage.staging import SUCCESS_FILE_NAME, StagingDirectory
from streamscale.storage.stores import (
    EntryType,
    get_store,
    has_content,
    iter_file_entries,
    list_files,
)

_MAX_INDIVIDUALLY_CHECKED_FILES = 32


@fast_dataclass(frozen=False)
class OutputTransaction:
    """Publishes an output, and optionally its scaler, completely or not at all.

    Within `lock_and_recover`, write parts to `staging`, and then call `commit_parts`.
    """

    output: Location
    overwrite: bool
    scaler: Location | None = None
    job_key: str | None = None
    """Equal for runs that give the same result; None if that cannot be known."""
    list_owned_files: Callable[[Location, bool], Collection[str]] | None = None
    """Takes a directory and `is_partial`, and raises unless streamscale wrote all of its files.

    If None, the output is one file, and never replaces a directory.
    """
    is_partial: bool = False
    """Whether the job changes only some files of an output directory."""
    previous_paths: Collection[str] = ()
    """The paths in the output when the lock was acquired."""
    _check_lock: LockCheck = lambda: None
    _applied_plan: CommitPlan | None = None

    @property
    def staging(self) -> StagingDirectory:
        return StagingDirectory.from_output(self.output)

    @contextmanager
    def lock_and_recover(self) -> Iterator[Any]:
        """Lock the output, and finish any interrupted commit.

        Yield that commit's result if it was of this same job, which then has nothing left to do.
        Otherwise yield None.
        """
        output = self.output
        _validate_not_root(output)
        with ExitStack() as stack:
            with output.translate_io_errors("write"):
                self._acquire_lock(stack)
            try:
                with output.translate_io_errors("write"):
                    recovered_result = self._recover_commit()
                    if recovered_result is None:
                        self.previous_paths = self.validate_destination()
                        self._prepare_staging(stack)
                yield recovered_result
            except BaseException as error:
                # After an error in the data or the options, the same job cannot succeed.
                is_permanent = isinstance(error, StreamscaleError) and isinstance(error, ValueError)
                with suppress(OSError):
                    self._check_lock()
                    self._roll_back(keep_checkpoints=not is_permanent)
                raise
            with output.translate_io_errors("clean up after writing"):
                self._check_lock()
                self._remove_staging()

    def validate_destination(self) -> Collection[str]:
        """Raise ExistsError unless the output and the scaler may be written.

        Return the paths in the existing output: `[""]` if it is one file.
        """
        with self.output.translate_io_errors("write"):
            existing_paths = self._validate_output(self.overwrite, self.is_partial)
        if self.scaler:
            OutputTransaction(self.scaler, self.overwrite).validate_destination()
        return existing_paths

    def commit_parts(
        self,
        part_by_path: dict[str, str],
        scaler_data: bytes = b"",
        result: Any = True,
        removed_paths: Collection[str] = (),
    ) -> None:
        """Publish the staged parts under their paths, and `scaler_data` as the scaler file.

        `result` is stored as JSON for `lock_and_recover`. A partial job deletes `removed_paths`.
        """
        with self.output.translate_io_errors("publish"):
            store = get_store(self.output)
            is_partial = self.is_partial and not store.is_absent(self.output)
            has_changes = bool(part_by_path or removed_paths)
            if is_partial and not has_changes and store.is_file(self.output / SUCCESS_FILE_NAME):
                return
            # Listing a large directory again would cost more than adding a few files to it.
            is_small_append = (
                is_partial
                and not removed_paths
                and len(part_by_path) <= _MAX_INDIVIDUALLY_CHECKED_FILES
                and all(store.is_absent(self.output / path) for path in part_by_path)
            )
        previous_paths = () if is_small_append else self.validate_destination()
        if is_partial:
            changed_paths = {*part_by_path, *removed_paths}
            previous_paths = changed_paths.intersection(previous_paths)
        plan = CommitPlan(
            job_key=self.job_key,
            part_by_path=part_by_path,
            scaler_path=str(self.scaler) if self.scaler else None,
            scaler_data=scaler_data,
            overwrite=self.overwrite,
            result=result,
            previous_paths=sorted(previous_paths),
            is_partial=is_partial,
        )
        with self.output.translate_io_errors("publish"):
            self._check_lock()
            new_commit = Commit(plan, self.output, self.scaler)
            new_commit.store_plan()
            new_commit.apply_plan()
        self._applied_plan = plan

    def _acquire_lock(self, stack: ExitStack) -> None:
        """Create and lock the staging directory, until `stack` is closed."""
        store = get_store(self.output)
        staging_directory = self.staging.location
        stack.enter_context(_make_provisional_directory(self.output.parent))
        store.make_directory(staging_directory)
        stack.callback(store.remove_if_empty, staging_directory)
        self._check_lock = stack.enter_context(lock_output(staging_directory, self.output))

    def _validate_output(self, overwrite: bool, is_partial: bool) -> Collection[str]:
        """Raise ExistsError unless the output may be written, and return the paths in it."""
        output = self.output
        entry_type = get_store(output).get_entry_type(output)
        if entry_type is EntryType.ABSENT:
            return []
        if entry_type is EntryType.FILE:
            if is_partial:
                raise ExistsError(f"{output} is a file, but an incremental job adds to a directory")
            if not overwrite:
                raise commit.create_exists_error(output)
            return [""]
        if entry_type is EntryType.OTHER or self.list_owned_files is None:
            raise ExistsError(f"{output} is {entry_type.value}; choose another output")
        if _is_empty_directory(output):
            return []
        if not (overwrite or is_partial):
            raise commit.create_exists_error(output)
        return self.list_owned_files(output, is_partial)

    def _recover_commit(self) -> Any:
        """Finish any interrupted commit. Return its result if it was of this job, else None."""
        stored_plan = CommitPlan.load(self.staging)
        if stored_plan is None:
            return None
        plan = replace(stored_plan, overwrite=stored_plan.overwrite or self.overwrite)
        scaler = self._restore_credentials(plan.scaler_path) if plan.scaler_path else None
        interrupted_commit = Commit(plan, self.output, scaler)
        try:
            interrupted_commit.apply_plan(
                lambda: self._validate_output(plan.overwrite, plan.is_partial)
            )
        except FileNotFoundError as error:
            raise self._create_recovery_error("some of its files are gone") from error
        is_same_job = self.job_key is not None and plan.job_key == self.job_key
        is_complete = is_same_job and interrupted_commit.is_published()
        self._clear_staging()
        return plan.result if is_complete else None

    def _restore_credentials(self, scaler_path: str) -> Location:
        """Return `scaler_path` with this job's credentials and endpoint for the same store."""
        location = Location.parse(scaler_path)
        if location.is_local:
            return location
        for job_location in (self.scaler, self.output):
            if job_location is not None and job_location.store == location.store:
                return replace(location, uri=job_location.uri)
        raise self._create_recovery_error(
            f"only the same command can save its scaler to {scaler_path}"
        )

    def _create_recovery_error(self, reason: str) -> StorageError:
        return StorageError(
            f"cannot finish the interrupted job on {self.output}: {reason}; to abandon it, "
            f"remove {self.staging.location}, which also contains any previous output"
        )

    def _prepare_staging(self, stack: ExitStack) -> None:
        """Create the staging subdirectories, and fail early if the scaler cannot be saved."""
        store = get_store(self.output)
        store.make_directory(self.staging.parts_directory)
        store.make_directory(self.staging.checkpoints_directory)
        if self.scaler:
            with self.scaler.translate_io_errors("write"):
                stack.enter_context(_make_provisional_directory(self.scaler.parent))
                draft = commit.locate_scaler_draft(self.scaler, self.output)
                get_store(draft).write(draft, b"", durable=False)
                get_store(draft).remove_file(draft)

    def _roll_back(self, *, keep_checkpoints: bool) -> None:
        """Clean up after a failure, unless a commit has started, which the next run finishes."""
        if CommitPlan.load(self.staging):
            return
        if self.scaler:
            draft = commit.locate_scaler_draft(self.scaler, self.output)
            with suppress(OSError):  # the scaler's store may be what failed
                get_store(draft).remove_file(draft)
        if keep_checkpoints and self.staging.recover_checkpoints():
            return
        self._remove_staging()

    def _clear_staging(self) -> None:
        """Remove everything in the staging directory except the lock."""
        staging = self.staging
        store = get_store(self.output)
        plan = self._applied_plan or CommitPlan.load(staging)  # it contains the whole scaler file
        if plan is not None:
            self._remove_previous_output(plan)
        for directory in (staging.checkpoints_directory, staging.parts_directory):
            staging.remove_files(directory, list_files(directory))
        # The plan is removed last, so that a run that is interrupted here counts as committed.
        for name in (commit.PREVIOUS_SCALER_NAME, commit.PLAN_NAME, commit.DISPLACED_PLAN_NAME):
            if store.is_file(staging.location / name):
                store.remove_file(staging.location / name)

    def _remove_previous_output(self, plan: CommitPlan) -> None:
        """Delete the displaced files that `plan` lists. Raise if there are others among them."""
        store = get_store(self.output)
        backup = self.staging.location / commit.PREVIOUS_OUTPUT_NAME
        entry_type = store.get_entry_type(backup)
        if entry_type is EntryType.FILE and plan.previous_paths == [""]:
            store.remove_file(backup)
        elif entry_type is EntryType.DIRECTORY:
            paths = [path for path in plan.previous_paths if path]
            self.staging.remove_files(backup, [*paths, SUCCESS_FILE_NAME])
        if store.is_file(backup) or list_files(backup):
            raise ExistsError(
                f"something was put at {self.output} just as it was replaced, and is now at "
                f"{backup}; move that away"
            )
        if backup.is_local and store.get_entry_type(backup) is EntryType.DIRECTORY:
            raise OSError(f"the empty directories at {backup} could not be removed")

    def _remove_staging(self) -> None:
        """Remove the lock file too, so that releasing the lock removes the empty directory."""
        self._clear_staging()
        if self.output.is_local:
            with suppress(PermissionError):  # Windows removes the lock file when it is released
                get_store(self.output).remove_file(self.staging.location / LOCK_NAME)


def publish_file(file: Location, data: bytes, *, overwrite: bool) -> None:
    """Write a small file atomically. If it already contains `data`, `overwrite` is not needed."""
    store = get_store(file)
    file = file.resolve_links()
    with file.translate_io_errors("write"):
        transaction = OutputTransaction(file, overwrite or has_content(file, data))
        if store.has_atomic_writes:
            transaction.validate_destination()
            store.write(file, data)
            return
        with transaction.lock_and_recover():
            part = transaction.staging.write_synced_part(data)
            transaction.commit_parts({"": part.name})


def _validate_not_root(output: Location) -> None:
    if not output.name or (output.is_local and os.path.ismount(output.path)):
        raise OptionError(
            f"{output} is a whole bucket or disk, which cannot be published in one step; "
            f"name an output inside it, such as {output / 'scaled'}"
        )


def _is_empty_directory(directory: Location) -> bool:
    if directory.is_local:
        return not any(get_store(directory).walk_directory(directory, lambda _: False))
    # In an object store, a subdirectory may be only a marker that pyarrow left behind.
    return not any(iter_file_entries(directory))


@contextmanager
def _make_provisional_directory(directory: Location) -> Iterator[None]:
    """Create `directory` and its parents. On exit, remove the new ones that are still empty."""
    store = get_store(directory)
    new_directories = []
    ancestor = directory
    while directory.is_local and store.is_absent(ancestor):
        new_directories.append(ancestor)
        ancestor = ancestor.parent
    try:
        store.make_directory(directory)
        for new_directory in new_directories:
            store.sync_locations(new_directory.parent)
        yield
    finally:
        for new_directory in new_directories:
            store.remove_if_empty(new_directory)
