"""How a pass is divided into tasks."""

import numpy as np
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.fitting import passes, tasks
from streamscale.tuning import get_tuning

ROW_COUNT = 400_000


@pytest.fixture
def task_counts(tune, monkeypatch):
    """Record each pass's number of tasks, with limits that treat a 4 MB file as 4 GB."""
    defaults = get_tuning()
    tune(
        min_fit_task_bytes=defaults.min_fit_task_bytes // 1000,
        min_chunk_split_values=defaults.min_chunk_split_values // 100,
        fit_task_cost_factor=0.001,
    )
    counts = []

    def plan_and_count_tasks(*args):
        planned_tasks = tasks.plan_tasks(*args)
        counts.append(len(planned_tasks))
        return planned_tasks

    monkeypatch.setattr(passes, "plan_tasks", plan_and_count_tasks)
    return counts


def draw_columns(group_count):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=ROW_COUNT), "key": rng.integers(group_count, size=ROW_COUNT)}


@pytest.mark.parametrize("row_group_size", [ROW_COUNT, 23_000, 3000, 1000])
@pytest.mark.parametrize("options", [{}, {"by": "key"}, {"where": "key > 20"}], ids=str)
def test_large_file_has_many_tasks_and_same_result_on_any_thread_count(
    write, task_counts, row_group_size, options
):
    data = draw_columns(300)
    path = write(data, row_group_size=row_group_size, max_rows_per_page=200, use_dictionary=["key"])
    scaler = ss.fit(path, columns="x", threads=1, **options)
    assert ss.fit(path, columns="x", threads=5, **options) == scaler
    assert task_counts[0] == task_counts[1] >= 64

    values = data["x"]
    if "where" in options:
        values = values[data["key"] > 20]
    assert scaler.rows == len(values)
    if "by" in options:
        values = values[data["key"] == 50]
    expected = (1 - values.mean()) / values.std()
    assert scaler.transform({"x": 1.0, "key": 50})["x"] == pytest.approx(expected, rel=1e-12)


def test_many_groups_reduce_task_count(write, task_counts):
    ss.fit(write(draw_columns(100_000), max_rows_per_page=200), columns="x", by="key")
    assert task_counts[0] <= 10


@pytest.mark.parametrize("row_group_size", [20_000, 3000])
@pytest.mark.parametrize(
    "options",
    [{}, {"where": "key > 2"}, {"method": "fill(0) | standard", "missing_values": [-999]}],
    ids=str,
)
def test_tasks_that_divide_columns_give_the_same_statistics(
    write, tune, task_counts, row_group_size, options
):
    rng = np.random.default_rng(0)
    names = [f"x{index}" for index in range(9)]
    data = {name: rng.normal(index, size=20_000) for index, name in enumerate(names)}
    data["x7"][::5] = -999
    data["key"] = rng.integers(20, size=20_000)
    path = write(data, row_group_size=row_group_size, max_rows_per_page=200)
    expected = ss.fit(pa.table(data), by="key", **options)

    tune(accumulator_budget_bytes=1000)
    scaler = ss.fit(path, by="key", threads=1, **options)
    assert ss.fit(path, by="key", threads=5, **options) == scaler
    assert task_counts[-1] > 2
    assert scaler.rows == expected.rows
    table = pa.table(data).filter(data["key"] > 2)
    for name in names:
        np.testing.assert_allclose(
            scaler.transform(table)[name], expected.transform(table)[name], atol=1e-12
        )
