"""An epoch of shuffled windows for a forecaster. The peers first load and scale the whole table."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bench.job import Job
from bench.programs import Statistics, run_step

BATCH_WINDOWS = 256
WINDOW_ROWS = 96
HORIZON_ROWS = 24
SPAN_ROWS = WINDOW_ROWS + HORIZON_ROWS
SERIES_KEY = "device"

type Batches = Iterable[tuple[np.ndarray, np.ndarray]]


def run_streamscale(job: Job) -> None:
    import streamscale as ss

    if job.step == "fit":
        ss.fit(job.source, **job.fit_options).save(job.output)
        return
    options = {"window": WINDOW_ROWS, "horizon": HORIZON_ROWS, "stride": job.stride}
    scaler = ss.load(job.scaler)
    batches = scaler.batches(job.source, BATCH_WINDOWS, series=SERIES_KEY, shuffle=True, **options)
    drain_windows(job, batches)


def run_numpy(job: Job) -> None:
    def gather_windows(matrix: np.ndarray, starts: np.ndarray) -> Batches:
        windows = sliding_window_view(matrix, (SPAN_ROWS, matrix.shape[1]))[:, 0]
        starts = np.random.default_rng(0).permutation(starts)
        for index in range(0, len(starts), BATCH_WINDOWS):
            batch = windows[starts[index : index + BATCH_WINDOWS]]
            yield batch[:, :WINDOW_ROWS], batch[:, WINDOW_ROWS:]

    run_peer(job, gather_windows)


def run_torch(job: Job) -> None:
    import torch

    class WindowDataset(torch.utils.data.Dataset):
        def __init__(self, matrix: np.ndarray, starts: np.ndarray) -> None:
            self.matrix = torch.from_numpy(matrix)
            self.starts = starts

        def __len__(self) -> int:
            return len(self.starts)

        def __getitem__(self, index: int) -> torch.Tensor:
            start = self.starts[index]
            return self.matrix[start : start + SPAN_ROWS]

    def load_windows(matrix: np.ndarray, starts: np.ndarray) -> Batches:
        dataset = WindowDataset(matrix, starts)
        for batch in torch.utils.data.DataLoader(dataset, BATCH_WINDOWS, shuffle=True):
            yield batch[:, :WINDOW_ROWS].numpy(), batch[:, WINDOW_ROWS:].numpy()

    run_peer(job, load_windows)


def run_peer(job: Job, iter_batches: Callable[[np.ndarray, np.ndarray], Batches]) -> None:
    """Call `iter_batches` with the scaled matrix and the first row of each window."""
    from bench.programs.with_polars import apply_statistics, fit_statistics, scan_source

    def run_epoch(job: Job, statistics: Statistics) -> None:
        frame = apply_statistics(scan_source(job), statistics).collect(engine="streaming")
        lengths = frame[SERIES_KEY].rle().struct["len"].to_numpy().astype(np.int64)
        stops = np.cumsum(lengths)
        starts = [
            np.arange(stop - length, stop - SPAN_ROWS + 1, job.stride)
            for length, stop in zip(lengths, stops, strict=True)
        ]
        matrix = frame.select(job.columns).to_numpy(order="c")
        del frame
        drain_windows(job, iter_batches(matrix, np.concatenate(starts)))

    run_step(job, fit_statistics, run_epoch)


def drain_windows(job: Job, batches: Batches) -> None:
    """Iterate over all batches, and save their count, shape and a sum that ignores their order."""
    window_count = 0
    total = 0.0
    for features, targets in batches:
        window_count += len(features)
        total += float(targets[:, -1, -1].sum())
    np.save(job.output, [[window_count, *features.shape[1:], total / window_count]])
