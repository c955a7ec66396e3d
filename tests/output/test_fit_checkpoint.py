"""A resumed `scale` reuses a fit only if that was slow enough to be saved."""

import errno
import os

import numpy as np
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from streamscale.fitting import fit
from streamscale.storage import sinks


@pytest.mark.parametrize(("min_seconds", "expected_fit_count"), [(0, 1), (3600, 2)])
def test_resumed_job_repeats_only_a_fast_fit(
    write, tmp_path, tune, monkeypatch, min_seconds, expected_fit_count
):
    tune(min_fit_checkpoint_bytes=0, min_fit_checkpoint_seconds=min_seconds)
    values = np.random.default_rng(0).normal(size=100)
    source = write({"x": values})
    output = tmp_path / "out.parquet"
    fit_count = 0
    run_first_pass = fit.run_first_pass

    def count_first_pass(*args):
        nonlocal fit_count
        fit_count += 1
        return run_first_pass(*args)

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(fit, "run_first_pass", count_first_pass)
    with monkeypatch.context() as patch:
        patch.setattr(sinks, "sync_file", raise_disk_full)
        with pytest.raises(ss.StorageError):
            ss.scale(source, output)
    ss.scale(source, output)

    assert fit_count == expected_fit_count
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(pq.read_table(output)["x"], expected, atol=1e-12)
