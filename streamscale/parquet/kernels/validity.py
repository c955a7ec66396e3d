"""Encoding which values of a flat column are not null."""

from streamscale.jit.compiler import int64, kernel
from streamscale.model.array_types import Bytes
from streamscale.parquet.kernels.rle_encoding import write_runs


@kernel
def write_validity_levels(is_valid: Bytes, out: Bytes) -> int:
    """Encode the flags `is_valid` as definition levels in `out`, and return their size.

    `out` has `compute_run_capacity` bytes.
    """
    return write_runs(is_valid, int64(1), out, int64(0))
