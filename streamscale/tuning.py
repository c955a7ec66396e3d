"""Size thresholds and timeouts. Tests reduce them, so that small inputs take the large paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from streamscale.fast_dataclasses import fast_dataclass

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


@fast_dataclass
class Tuning:
    # Parquet
    uses_page_kernels: bool = True
    """If false, pyarrow decodes every column chunk."""
    page_batch_bytes: int = 4 * MIB
    rewrite_task_bytes: int = 4 * MIB
    max_small_file_bytes: int = 2 * MIB
    """Files up to this size are read and written in batches."""
    max_prefetched_chunk_factor: int = 16
    """The largest chunk fetched whole from a store, as a multiple of a row range's memory."""
    min_chunk_split_values: int = 1 << 17
    """With fewer values in each part of a split chunk, most pages would be decoded twice."""
    max_in_memory_group_ids: int = 1 << 23
    """The group IDs of a row group with more rows are spilled to a temporary file."""
    row_range_bytes: int = 8 * MIB
    """The decoded size of the lists or strings of one column in a row range."""
    decode_step_bytes: int = 8 * MIB
    """The pages and codes of the columns that are decoded together."""
    row_range_rows: int = 1 << 18
    """The rows of a row range without groups, whose codes and permutation stay in the cache."""

    # CSV
    csv_first_read_bytes: int = 256 * KIB
    csv_block_bytes: int = 6 * MIB
    """jemalloc reuses no buffer of 8 MiB or more, so each larger block would cause page faults."""

    # Arrays and sparse matrices
    array_chunk_values: int = 1 << 20
    max_array_chunk_values: int = 1 << 23
    max_npy_row_values: int = 1 << 22
    """Longer rows of a .npy output are written in several chunks."""
    min_wide_array_columns: int = 500
    sparse_chunk_values: int = 1 << 19
    sparse_chunk_values_per_column: int = 32

    # Fitting
    min_fit_task_bytes: int = 4 * MIB
    fit_task_cost_factor: float = 1.0
    """Multiplies the fixed costs of a file, a column and a group when tasks are sized."""
    min_fit_checkpoint_bytes: int = 256 * MIB
    min_fit_checkpoint_seconds: float = 2.0
    """A smaller or faster fit is repeated after a crash, since saving it would slow every job."""
    min_concurrent_fit_bytes: int = 64 * MIB
    """A smaller dataset is always fitted before it is written."""
    accumulator_budget_bytes: int = 24 * MIB
    bracket_standard_errors: float = 4.0
    """The margin of a bracket. About one rank in 16,000 is outside it, and takes more passes."""

    # Batches
    split_values: int = 3 << 19
    """The feature values of one split of a data loader, which fit in one arena with their pages."""
    shuffle_pool_bytes: int = 16 * MIB

    # Object stores
    s3_max_attempts: int = 10
    s3_max_copy_bytes: int = 5 * GIB
    """S3 copies no more in one request."""
    max_upload_bytes: int | None = None
    """Replaces each store's own limit on the size of an uploaded file."""
    upload_sample_bytes: int = 16 * MIB
    heartbeat_interval_seconds: float = 1.0
    lease_timeout_seconds: float = 15.0

    # Processes
    cluster_connect_timeout_seconds: float = 10.0
    worker_timeout_seconds: float = 300.0
    polars_probe_timeout_seconds: float = 10.0


_current = Tuning()


def get_tuning() -> Tuning:
    return _current


@contextmanager
def override_tuning(**changes: Any) -> Iterator[None]:
    """Replace the fields named in `changes` for all threads of this process, within the block."""
    global _current
    previous = _current
    _current = replace(previous, **changes)
    try:
        yield
    finally:
        _current = previous
