"""`Batches` in real loader workers, and on two ranks that talk over loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamscale as ss
from streamscale.dataloader.ranks import compute_batch_sizes
from tests.support import read_code_blocks

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader  # noqa: E402

from streamscale.torch import Batches  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

ROW_COUNT = 1000
FRAME = pl.DataFrame(
    {"id": range(ROW_COUNT), "x": np.arange(ROW_COUNT) / 2, "name": ["a", "b"] * 500}
)


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(FRAME, label="id")


@pytest.fixture
def path(write):
    return write(FRAME.to_arrow(), row_group_size=90)


def collect_ids(batches):
    return [i for _, ids, *_ in batches for i in ids.tolist()]


def test_batches_are_tensors(scaler, path):
    features, ids, extra = next(iter(DataLoader(Batches(scaler, path, 4, extra="name"), None)))
    assert (features.dtype, ids.dtype, extra) == (torch.float32, torch.int64, {"name": [*"abab"]})
    expected = scaler.transform(FRAME[:4], dtype="float32")["x"]
    assert features.ravel().tolist() == expected.to_list()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_partition_rows_and_follow_epoch(scaler, path, context):
    dataset = Batches(scaler, path, 64, shuffle=True, where="id % 3 > 0")
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(dataset, None, timeout=120, **options)
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(collect_ids(loader))
        assert sorted(orders[-1]) == [i for i in range(ROW_COUNT) if i % 3]
    assert orders[0] == orders[2] != orders[1]


def test_query_requires_spawned_workers(scaler, tune):
    tune(polars_probe_timeout_seconds=1)
    dataset = Batches(scaler, FRAME.lazy(), 64)
    assert collect_ids(dataset) == list(range(ROW_COUNT))
    with pytest.raises(ss.UnsupportedError, match="spawn"):
        collect_ids(
            DataLoader(dataset, None, num_workers=2, timeout=60, multiprocessing_context="fork")
        )
    loader = DataLoader(dataset, None, num_workers=2, timeout=120, multiprocessing_context="spawn")
    assert sorted(collect_ids(loader)) == list(range(ROW_COUNT))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("where", [None, "id < 193"])
@pytest.mark.parametrize("source_type", ["file", "frame", "query"])
def test_ranks_get_equal_batch_counts_and_all_rows(scaler, path, source_type, where, shuffle):
    source = {"file": path, "frame": FRAME, "query": FRAME.lazy()}[source_type]
    size = 32 if where else 111  # one rank has one row more than a multiple of this
    options = {"where": where, "shuffle": shuffle, "world_size": 3}
    ranks = [list(Batches(scaler, source, size, rank=rank, **options)) for rank in range(3)]
    assert len({len(batches) for batches in ranks}) == 1
    assert sorted(i for batches in ranks for i in collect_ids(batches)) == [
        *range(193 if where else ROW_COUNT)
    ]


def test_shards_that_would_drop_rows_are_rejected(scaler):
    for rank in range(2):
        with pytest.raises(ss.DataError, match="drop_last"):
            list(Batches(scaler, FRAME[:5], 1, rank=rank, world_size=2))
        assert (
            len(list(Batches(scaler, FRAME[:5], 1, rank=rank, world_size=2, drop_last=True))) == 2
        )


@given(st.lists(st.integers(0, 60), min_size=2, max_size=4), st.integers(1, 9), st.booleans())
def test_batch_sizes_give_equal_batch_counts(shard_row_counts, size, drop_last):
    batch_counts = set()
    for row_count in shard_row_counts:
        remaining_rows = row_count
        sizes = []
        for requested_size in compute_batch_sizes(row_count, shard_row_counts, size, drop_last):
            sizes.append(min(requested_size, remaining_rows))
            remaining_rows -= sizes[-1]
        assert all(
            0 < actual_size <= size and (actual_size == size or not drop_last)
            for actual_size in sizes
        )
        assert (
            remaining_rows == 0 or drop_last or min(shard_row_counts) * size < max(shard_row_counts)
        )
        batch_counts.add(len(sizes))
    assert len(batch_counts) == 1


RANK_SCRIPT = """
import datetime, json, sys, torch, streamscale as ss
from streamscale.torch import Batches
path, rendezvous, rank = sys.argv[1:]
dataset = Batches(ss.fit(path, label="id"), path, 50, shuffle=True, where="id < 801")
timeout = datetime.timedelta(seconds=60)
torch.distributed.init_process_group("gloo", rendezvous, timeout, world_size=2, rank=int(rank))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
seen = []
for features, ids in torch.utils.data.DataLoader(dataset, None, num_workers=2):
    model(features).sum().backward()  # which waits for the other rank
    seen.append(ids.tolist())
torch.distributed.destroy_process_group()
print(json.dumps(seen))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_ranks_train_synchronously(path, tmp_path):
    command = [sys.executable, "-c", RANK_SCRIPT, path, (tmp_path / "rendezvous").as_uri()]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        first, second = (json.loads(rank.communicate(timeout=240)[0]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert len(first) == len(second) == 9
    assert sorted(i for batch in first + second for i in batch) == list(range(801))


@pytest.mark.parametrize(
    "options", [{"shard": (0, 2)}, {"rank": 0}, {"rank": 2, "world_size": 2}], ids=str
)
def test_invalid_shard_options_are_rejected(scaler, options):
    with pytest.raises(ss.OptionError, match=r"rank=? and world_size"):
        Batches(scaler, FRAME, 8, **options)


def test_manual_click_model_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for _, code, _ in read_code_blocks("docs/pytorch.md")[:2]:
        exec(code, namespace)
    by_site = namespace["sites"].weight.detach().ravel()
    assert 1.5 < by_site[:10].mean() - by_site[10:].mean() < 2.5
    assert namespace["numbers"].weight[0, 0] > 0.5
