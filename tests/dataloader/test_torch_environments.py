"""`Batches` under Hugging Face Accelerate, and on file-backed arrays in loader workers."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import streamscale as ss
from streamscale.columnar.array_pickling import make_picklable

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader  # noqa: E402

from streamscale.torch import Batches  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

ACCELERATE_RANK = """
import datetime, json, os, sys, torch, streamscale as ss
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from streamscale.torch import Batches
from torch.utils.data import ChainDataset, DataLoader

path, rendezvous = sys.argv[1:]
timeout = datetime.timedelta(seconds=120)
torch.distributed.init_process_group("gloo", rendezvous, timeout, 2, int(os.environ["RANK"]))
accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
dataset = Batches(ss.fit(path, label="id"), path, 50)

def prepare_shard(dataset, **options):
    return prepare_data_loader(DataLoader(dataset, 1, **options), dispatch_batches=False)

chained = ChainDataset([dataset])
loaders = {
    "dispatched": accelerator.prepare(DataLoader(dataset, None)),
    "dispatched with workers": accelerator.prepare(DataLoader(dataset, None, num_workers=2)),
    "sharded": prepare_shard(dataset),
    "wrapped": prepare_shard(chained),
    "wrapped, fork": prepare_shard(chained, num_workers=1, multiprocessing_context="fork"),
    "wrapped, spawn": prepare_shard(chained, num_workers=1, multiprocessing_context="spawn"),
    "unprepared": DataLoader(dataset, None),
}
results = {}
for name, loader in loaders.items():
    try:
        results[name] = [row_id for _, ids in loader for row_id in ids.ravel().tolist()]
    except ss.OptionError as error:
        assert "accelerator.prepare" in str(error)
        results[name] = "rejected"
torch.distributed.destroy_process_group()
print(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_accelerate_yields_every_row_or_raises(write, tmp_path):
    pytest.importorskip("accelerate")
    path = write({"id": range(1000), "x": np.arange(1000.0)})
    command = [sys.executable, "-c", ACCELERATE_RANK, path, (tmp_path / "rendezvous").as_uri()]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    variables |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    processes = []
    try:
        for rank in "01":
            environment = os.environ | variables | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        results = [json.loads(process.communicate(timeout=300)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    row_ids = [row_id for result in results for row_id in result.pop("unprepared")]
    assert sorted(row_ids) == list(range(1000))
    assert all(list(result.values()) == ["rejected"] * 6 for result in results)


VALUES = np.arange(40_000.0).reshape(-1, 2)


@pytest.fixture
def memmap(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    return np.load(tmp_path / "values.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "make_view",
    [np.asarray, np.transpose, lambda array: array[100:-7:3, 1], lambda array: array[::-1]],
)
def test_memmap_view_is_pickled_by_path(memmap, make_view):
    pickled = pickle.dumps(make_picklable(make_view(memmap)))
    assert len(pickled) < 1000
    np.testing.assert_array_equal(pickle.loads(pickled), make_view(VALUES))


def test_memmap_that_differs_from_its_file_is_pickled_by_value(memmap):
    copy_on_write = np.load(memmap.filename, mmap_mode="c")
    copy_on_write[0, 0] = -1
    for array in (copy_on_write, memmap + 1, memmap.copy()):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(make_picklable(array))), array)


def test_in_memory_hdf5_dataset_is_rejected():
    h5py = pytest.importorskip("h5py")
    with h5py.File.in_memory() as file, pytest.raises(ss.UnsupportedError, match="num_workers"):
        make_picklable(file.create_dataset("values", data=VALUES))


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_reopen_file_backed_arrays(start_method, memmap, tmp_path):
    h5py = pytest.importorskip("h5py")
    zarr = pytest.importorskip("zarr")
    scaler = ss.fit(VALUES, "none")
    with h5py.File(tmp_path / "values.h5", "w") as file:
        hdf5_dataset = file.create_dataset("group/values", data=VALUES)
        zarr_array = zarr.create_array(tmp_path / "values.zarr", data=VALUES)
        datasets = [Batches(scaler, source, 4096) for source in (memmap, hdf5_dataset, zarr_array)]
        assert len(pickle.dumps(datasets)) < VALUES.nbytes / 10
        # One loader for all sources, since each worker takes seconds to start.
        options = {"num_workers": 2, "multiprocessing_context": start_method, "timeout": 120}
        batches = list(DataLoader(torch.utils.data.ChainDataset(datasets), None, **options))
    assert sorted(torch.cat(batches).tolist()) == np.repeat(VALUES, 3, axis=0).tolist()
