"""The length of `Batches`, and resuming it alone and in torchdata's `StatefulDataLoader`."""

import json
import shutil
from itertools import chain, islice

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.support import read_code_blocks

torch = pytest.importorskip("torch")
stateful_dataloader = pytest.importorskip("torchdata.stateful_dataloader")

from torch.utils.data import DataLoader  # noqa: E402

from streamscale.torch import Batches  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*(fork|set_vital)"
)

FRAME = pl.DataFrame({"id": range(500), "store": np.arange(500) // 170, "x": np.arange(500) / 2})
WINDOWS = {"window": 5, "horizon": 2, "series": "store"}


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(FRAME, columns="x")


@pytest.fixture
def path(write):
    return write(FRAME.to_arrow(), row_group_size=90)


def list_ids(batches):
    """Return the `id` of the first row of each sample, for each batch."""
    return [extra["id"].reshape(len(X), -1)[:, 0].tolist() for X, *_, extra in batches]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, WINDOWS | {"shuffle": True}], ids=str)
@pytest.mark.parametrize(("worker_count", "size"), [(0, 64), (3, 48), (3, 200)])
def test_length_is_batch_count_of_every_rank(scaler, path, options, drop_last, worker_count, size):
    options = options | {"extra": "id", "where": "id <> 77", "drop_last": drop_last}
    expected_ids = [i for (i,) in list_ids(scaler.batches(path, 1, **options))]
    ids = []
    for rank in range(2):
        dataset = Batches(scaler, path, size, rank=rank, world_size=2, **options)
        context = "fork" if worker_count else None
        loader = DataLoader(
            dataset, None, num_workers=worker_count, multiprocessing_context=context
        )
        batches = list_ids(loader)
        assert (
            len(batches)
            == len(loader)
            == len(Batches(scaler, FRAME, size, rank=0, world_size=2, **options))
        )
        ids += chain(*batches)
    assert len(set(ids)) == len(ids)
    assert set(ids) <= set(expected_ids)
    assert len(ids) == (
        len(expected_ids) // (2 * size) * 2 * size if drop_last else len(expected_ids)
    )


def test_stream_has_no_length_and_is_read_once(scaler):
    table = FRAME.to_arrow()
    reader = pa.RecordBatchReader.from_batches(table.schema, table.to_batches(100))
    dataset = Batches(scaler, reader, 64, extra="id")
    with pytest.raises(TypeError, match="len"):
        len(dataset)
    assert dataset
    assert list(chain(*list_ids(list(dataset)))) == list(range(500))


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, WINDOWS | {"shuffle": True}], ids=str)
def test_stateful_loader_resumes_with_same_rows(scaler, path, tune, options, worker_count):
    tune(shuffle_pool_bytes=2000)

    def create_loader(epoch):
        dataset = Batches(scaler, path, 32, extra="id", shuffle_bytes=100_000, **options)
        dataset.set_epoch(epoch)
        worker_options = {"multiprocessing_context": "fork", "persistent_workers": True}
        return stateful_dataloader.StatefulDataLoader(
            dataset, None, num_workers=worker_count, **(worker_options if worker_count else {})
        )

    expected = list_ids(create_loader(epoch=3))
    ids = []
    state = {}
    for batch_count in (5, 4, None):  # a resumed epoch is interrupted again
        loader = create_loader(epoch=0 if state else 3)
        loader.load_state_dict(state)
        ids += list_ids(islice(loader, batch_count))
        state = loader.state_dict()
    assert ids == expected

    loader = create_loader(epoch=4)
    loader.load_state_dict(state)  # that of a finished epoch
    assert list_ids(loader) == list_ids(create_loader(epoch=4))


@pytest.mark.parametrize("source_type", ["moved file", "frame", "query"])
def test_state_resumes_one_iteration(scaler, path, tmp_path, source_type):
    source = {"moved file": path, "frame": FRAME, "query": FRAME.lazy()}[source_type]
    dataset = Batches(scaler, source, 64, extra="id", shuffle=True)
    expected = list_ids(dataset)
    list(islice(dataset, 3))
    state = json.loads(json.dumps(dataset.state_dict()))
    if source_type == "moved file":
        source = shutil.move(path, tmp_path / "moved.parquet")
    resumed = Batches(scaler, source, 64, extra="id", shuffle=True, threads=1)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert list_ids(resumed) == expected[3:]
    assert list_ids(resumed) == expected


def test_state_of_other_options_or_data_is_rejected(scaler, path, write):
    def save_state(source):
        dataset = Batches(scaler, source, 64)
        next(iter(dataset))
        return dataset.state_dict()

    state = save_state(path)
    with pytest.raises(ss.OptionError, match="options"):
        Batches(scaler, path, 64, shuffle=True).load_state_dict(state)
    with pytest.raises(ss.OptionError, match="scaler"):
        Batches(ss.fit(FRAME, "minmax", columns="x"), path, 64).load_state_dict(state)
    with pytest.raises(ss.OptionError, match="state_dict"):
        Batches(scaler, path, 64).load_state_dict({"epoch": 1})
    other_path = write(FRAME.reverse().to_arrow(), "other.parquet", row_group_size=90)
    with pytest.raises(ss.DataError, match="data"):
        Batches(scaler, other_path, 64).load_state_dict(state)

    dataset = Batches(scaler, path, 64, rank=1, world_size=2)
    dataset.load_state_dict(state)
    with pytest.raises(ss.OptionError, match="world_size=1"):
        iter(dataset)
    dataset = Batches(scaler, FRAME.reverse(), 64)
    dataset.load_state_dict(save_state(FRAME))
    with pytest.raises(ss.DataError, match="order"):
        next(iter(dataset))


def test_manual_example_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__", "ss": ss, "torch": torch, "Batches": Batches}
    blocks = [code for _, code, _ in read_code_blocks("docs/pytorch.md")]
    exec(blocks[0], namespace)
    exec(next(code for code in blocks if "StatefulDataLoader" in code), namespace)
    assert len(namespace["loader"]) == 79
