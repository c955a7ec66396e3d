"""A panel of rows by date, and what `rank` and `over=` give for it according to pandas."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

FEATURES = ["x", "ties", "gaps"]


def divide_by_spread(values, offset, spread):
    return (values - offset) / (spread if spread > 0 else 1)


def scale_by_mad(values):
    mad = (values - values.median()).abs().median()
    return divide_by_spread(values, values.median(), 1.4826 * mad)


def scale_robustly(values, low=0.25, high=0.75):
    return divide_by_spread(values, values.median(), values.quantile(high) - values.quantile(low))


REFERENCES = {
    "rank(over=date)": lambda x: x.rank(pct=True),
    "standard(over=date)": lambda x: divide_by_spread(x, x.mean(), x.std(ddof=0)),
    "standard(scale=False, over=date)": lambda x: x - x.mean(),
    "minmax(over=date)": lambda x: divide_by_spread(x, x.min(), x.max() - x.min()),
    "minmax(-1, 1, over=date)": lambda x: 2 * divide_by_spread(x, x.min(), x.max() - x.min()) - 1,
    "robust(10, 90, over='date')": lambda x: scale_robustly(x, 0.1, 0.9),
    "mad(over=[date])": scale_by_mad,
    "fill(0) | rank(over=date) | affine(0.5, 0.25)": lambda x: x.fillna(0).rank(pct=True) * 4 - 2,
    "robust(over=date) | clip(-1, 1) | fill(0)": lambda x: scale_robustly(x).clip(-1, 1).fillna(0),
    "rank(over=date) | standard(scale=False, over=date)": (
        lambda x: x.rank(pct=True) - x.rank(pct=True).mean()
    ),
}


def generate_panel(seed=0):
    """Return rows sorted by date, in groups of 1 to 700. One group has no value of `gaps`."""
    rng = np.random.default_rng(seed)
    days = np.repeat(np.arange(12), [1, 40, 2, 700, 130, 33, 1, 260, 90, 3, 180, 60])
    gaps = rng.normal(size=len(days))
    gaps[rng.random(len(days)) < 0.1] = np.nan
    return pa.table(
        {
            "date": (19723 + days + 100 * seed).astype("datetime64[D]"),
            "sector": rng.choice(["a", "b", "c"], len(days)),
            "x": rng.lognormal(size=len(days)),
            "ties": rng.integers(-3, 4, len(days)),
            "gaps": pa.array(gaps, mask=(rng.random(len(days)) < 0.2) | (days == 5)),
        }
    )


PANEL = generate_panel()
SHUFFLED = PANEL.take(np.random.default_rng(1).permutation(len(PANEL)))


def compute_expected(table, method="rank(over=date)", keys="date"):
    groups = table.to_pandas().astype(dict.fromkeys(FEATURES, float)).groupby(keys, dropna=False)
    return groups[FEATURES].transform(REFERENCES[method]).to_numpy()


def to_matrix(data):
    frame = data if isinstance(data, pd.DataFrame) else pl.DataFrame(data)
    return frame[FEATURES].to_numpy()


def write_parts(table, directory, bounds, suffix="parquet"):
    """Write the rows between consecutive `bounds` as files that are numbered without padding."""
    directory.mkdir(exist_ok=True)
    for index, (start, stop) in enumerate(zip(bounds, [*bounds[1:], None], strict=True)):
        path = directory / f"part-{index}.{suffix}"
        if suffix == "parquet":
            pq.write_table(table[start:stop], path, row_group_size=100)
        elif suffix == "csv":
            pl.DataFrame(table[start:stop]).write_csv(path)
        else:
            pl.DataFrame(table[start:stop]).write_ipc(path)
    return directory


def read_parts(directory):
    paths = sorted(directory.glob("*.parquet"), key=lambda path: (len(path.name), path.name))
    return pa.concat_tables(map(pq.read_table, paths))
