"""Write the sample houses, train.parquet and test.parquet, here or in a given directory."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SEED = 0
ROWS = {"train": 800, "test": 200}


def generate_houses(row_count: int, random: np.random.Generator) -> pa.Table:
    size = random.lognormal(np.log(1800), 0.35, row_count).round()
    bedrooms = (1.2 + size / 1000 + random.normal(0, 0.8, row_count)).round().clip(1, 7)
    price = 50_000 + 150 * size + 12_000 * bedrooms + random.normal(0, 25_000, row_count)
    return pa.table({"size": size, "bedrooms": bedrooms.astype(np.int64), "price": price.round(-2)})


def main(directory: Path) -> None:
    random = np.random.default_rng(SEED)
    for name, row_count in ROWS.items():
        pq.write_table(generate_houses(row_count, random), directory / f"{name}.parquet")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
