import numpy as np
import pyarrow as pa
import pytest

from streamscale.columnar.batches import BATCH_BYTES, rebatch_by_size

ROW_COUNT = 12_000
TEXT = pa.array([None] * 4000 + ["x" * 5000] * 8000)
VECTORS = pa.FixedSizeListArray.from_arrays(np.zeros(ROW_COUNT * 512), 512)


@pytest.mark.parametrize(
    "make_column",
    [
        lambda: TEXT,
        lambda: TEXT.cast(pa.string_view()),
        lambda: VECTORS,
        lambda: VECTORS.cast(pa.large_list(pa.float64())),
        lambda: pa.StructArray.from_arrays([TEXT], ["a"]),
        lambda: pa.ListArray.from_arrays(np.arange(ROW_COUNT + 1), TEXT),
    ],
)
def test_rebatching_depends_only_on_decoded_size(make_column):
    table = pa.table({"n": np.arange(ROW_COUNT), "wide": make_column()})
    from_one_batch = list(rebatch_by_size(table.to_batches(ROW_COUNT)))
    from_many_batches = list(rebatch_by_size(table.to_batches(777)))
    assert list(map(len, from_one_batch)) == list(map(len, from_many_batches))
    assert len(from_one_batch) >= 5
    assert len(from_one_batch[1]) * 4096 < 1.01 * BATCH_BYTES
    assert pa.Table.from_batches(from_many_batches).equals(table)
