"""Seeded synthetic tables, made a block at a time so that their size is not bound by memory."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

# Returns `row_count` rows, of which the first is row `start` of the whole table.
type TableFactory = Callable[[Generator, int, int], pa.Table]

BLOCK_ROWS = 1 << 20  # pyarrow's default row group
NEW_YEAR = 1_704_067_200
MICROSECONDS = 1_000_000
ZONES = 300
VEHICLES = 100_000
INSTRUMENTS = 5000
JOINT_COUNT = 32
EMBEDDING_WIDTH = 768
SENTINEL = -999
SERIES_ROWS = 20_000

TRIP_MEASURES = (
    "passenger_count",
    "trip_distance",
    "fare_amount",
    "extra",
    "mta_tax",
    "tip_amount",
    "tolls_amount",
    "congestion_surcharge",
    "total_amount",
)


def generate_blocks(
    make_table: TableFactory, row_count: int, seed: int, block_rows: int = BLOCK_ROWS
) -> Iterator[pa.Table]:
    """Yield a table in blocks, each with its own seed, so the row count changes no values."""
    for start in range(0, row_count, block_rows):
        rng = np.random.default_rng([seed, start])
        yield make_table(rng, min(block_rows, row_count - start), start)


def list_feature_names(count: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(count))


def draw_weighted(rng: Generator, row_count: int, weights: dict[float, int]) -> np.ndarray:
    """Draw keys by their integer weights. This is several times faster than `rng.choice`."""
    repeated_keys = np.repeat(list(weights), list(weights.values()))
    return repeated_keys[rng.integers(len(repeated_keys), size=row_count)]


def make_trips(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return rows like New York's yellow taxi records, with fixed fees and heavy tails."""
    miles = rng.lognormal(0.6, 0.85, row_count)
    seconds = (120 + miles * rng.uniform(150, 420, row_count)).astype(np.int64)
    pickup = (
        NEW_YEAR + np.arange(start, start + row_count) * 4 // 5 + rng.integers(3600, size=row_count)
    )
    payment = draw_weighted(rng, row_count, {1: 78, 2: 19, 3: 1, 4: 2})
    sign = np.where(payment == 4, -1, 1)  # disputed trips are refunded
    fare = sign * (3 + 0.7 * np.round(miles * 5 + seconds / 150))
    extra = draw_weighted(rng, row_count, {0.0: 42, 1.0: 19, 2.5: 24, 3.5: 8, 5.0: 6, 7.5: 1})
    tax = sign * draw_weighted(rng, row_count, {0.5: 99, 0.0: 1})
    tolls = (miles > 5) * draw_weighted(rng, row_count, {0.0: 40, 6.94: 55, 13.38: 3, 14.75: 2})
    congestion = draw_weighted(rng, row_count, {2.5: 92, 0.0: 8})
    bill = fare + extra + tax + tolls + congestion
    tip = (
        (payment == 1)
        * bill
        * draw_weighted(rng, row_count, {0: 6, 0.1: 9, 0.15: 12, 0.2: 60, 0.25: 13})
    )
    unreported = rng.random(row_count) < 0.04
    popularity = {zone: 3000 // zone for zone in range(1, ZONES + 1)}
    passengers = draw_weighted(rng, row_count, {0: 1, 1: 76, 2: 14, 3: 4, 4: 2, 5: 2, 6: 1})
    return pa.table(
        {
            "vendor_id": draw_weighted(rng, row_count, {1: 25, 2: 75}).astype(np.int32),
            "pickup_time": pa.array(pickup * MICROSECONDS, pa.timestamp("us")),
            "dropoff_time": pa.array((pickup + seconds) * MICROSECONDS, pa.timestamp("us")),
            "passenger_count": pa.array(passengers, mask=unreported),
            "trip_distance": miles.round(2),
            "rate_code": pa.array(
                draw_weighted(rng, row_count, {1: 94, 2: 4, 5: 1, 99: 1}), mask=unreported
            ),
            "store_and_forward": pa.array(["N", "Y"]).take(
                draw_weighted(rng, row_count, {0: 199, 1: 1})
            ),
            "pickup_zone": draw_weighted(rng, row_count, popularity).astype(np.int32),
            "dropoff_zone": draw_weighted(rng, row_count, popularity).astype(np.int32),
            "payment_type": payment,
            "fare_amount": fare.round(2),
            "extra": extra,
            "mta_tax": tax,
            "tip_amount": tip.round(2),
            "tolls_amount": tolls,
            "congestion_surcharge": pa.array(congestion, mask=unreported),
            "total_amount": (bill + tip).round(2),
        }
    )


def make_fleet_trips(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return trips with a key of 100,000 values."""
    table = make_trips(rng, row_count, start)
    return table.set_column(0, "vehicle_id", pa.array(rng.integers(VEHICLES, size=row_count)))


def make_trips_with_sentinels(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return trips in which three of the measures are sometimes -999."""
    table = make_trips(rng, row_count, start)
    for name in ("passenger_count", "trip_distance", "tip_amount"):
        column = pc.if_else(rng.random(row_count) < 0.02, SENTINEL, table[name])
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def make_clicks(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return rows like advertising logs: 13 heavy-tailed counts, up to half of them null."""
    columns = {"clicked": draw_weighted(rng, row_count, {0: 3, 1: 1}).astype(np.int8)}
    for index, name in enumerate(list_feature_names(13)):
        counts = np.exp(rng.standard_normal(row_count, np.float32) * 1.5 + index % 4).astype(
            np.int64
        )
        columns[name] = pa.array(counts, mask=rng.random(row_count, np.float32) < index / 24)
    return pa.table(columns | {"site": rng.integers(1000, size=row_count, dtype=np.int32)})


def create_noise_factory(
    width: int, dtype: type = np.float64, null_fraction: float = 0
) -> TableFactory:
    """Return a factory of normal values that neither a dictionary nor a codec can shrink."""

    def make_noise(rng: Generator, row_count: int, start: int) -> pa.Table:
        def make_column(index: int) -> pa.Array:
            values = rng.standard_normal(row_count, dtype) * (1 + index % 7) + index % 100
            return pa.array(
                values, mask=rng.random(row_count) < null_fraction if null_fraction else None
            )

        return pa.table(
            [make_column(index) for index in range(width)], names=list_feature_names(width)
        )

    return make_noise


def make_sensor_series(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return 8 float32 readings, in one long series for each device."""
    devices = np.arange(start, start + row_count) // SERIES_ROWS
    readings = create_noise_factory(8, np.float32)(rng, row_count, start)
    return readings.append_column("device", pa.array(devices, pa.int32()))


def make_panel(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return 12 factors for about 5,000 instruments a day, sorted by date. Four have nulls."""
    row_indices = np.arange(start, start + row_count)
    day_sizes = INSTRUMENTS - np.arange((start + row_count) // (INSTRUMENTS // 2) + 1) * 37 % 500
    day_starts = np.cumsum(day_sizes) - day_sizes
    days = np.searchsorted(day_starts, row_indices, "right") - 1
    symbols = pa.array([f"SH{600_000 + index}" for index in range(INSTRUMENTS)])
    columns = {
        "date": pa.array(days.astype(np.int32) + NEW_YEAR // 86_400, pa.date32()),
        "instrument": symbols.take(row_indices - day_starts[days]),
        "close": np.round(rng.lognormal(3, 0.8, row_count), 2),
    }
    for index, name in enumerate(list_feature_names(12)):
        values = rng.standard_normal(row_count)
        if index % 2:
            values = np.exp(values)
        is_null = rng.random(row_count) < 0.05 if index % 3 == 0 else None
        columns[name] = pa.array(values, mask=is_null)
    return pa.table(columns)


def make_reviews(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return rows of mostly text, with two numeric columns."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (5000, 9), np.uint8)
    words = pa.array([bytes(word[: 3 + index % 7]).decode() for index, word in enumerate(letters)])

    def make_text(word_count: int, separator: str) -> pa.Array:
        ranks = (len(words) ** rng.random(row_count * word_count)).astype(
            np.int32
        ) - 1  # Zipf's law
        offsets = np.arange(row_count + 1, dtype=np.int32) * word_count
        return pc.binary_join(pa.ListArray.from_arrays(offsets, words.take(ranks)), separator)

    return pa.table(
        {
            "author": make_text(2, "."),
            "category": make_text(1, ""),
            "link": make_text(4, "/"),
            "title": make_text(5, " "),
            "body": make_text(30, " "),
            "price": rng.lognormal(3, 1, row_count).round(2),
            "votes": rng.geometric(0.05, row_count),
        }
    )


def make_telemetry(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return counters that suit delta encoding and readings that suit byte-stream split."""
    ticks = np.arange(start, start + row_count)
    columns = {"time": pa.array(NEW_YEAR * 1000 + ticks * 10, pa.timestamp("ms"))}
    for index, name in enumerate(list_feature_names(8)):
        if index < 4:
            columns[name] = ticks * 10**index + rng.integers(10 ** (index + 1), size=row_count)
        else:
            columns[name] = 20 * index + np.sin(ticks / 1e5) + rng.normal(0, 0.1, row_count)
    return pa.table(columns)


def make_vectors(rng: Generator, row_count: int, start: int) -> pa.Table:
    values = rng.standard_normal(row_count * EMBEDDING_WIDTH, np.float32) * 0.3 + 0.1
    embedding = pa.FixedSizeListArray.from_arrays(values, EMBEDDING_WIDTH)
    return pa.table({"id": np.arange(start, start + row_count), "embedding": embedding})


def make_episode(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return one episode of a robot, whose joints move as random walks from a random pose."""
    steps = rng.standard_normal((row_count, JOINT_COUNT), np.float32) * 0.02
    states = rng.standard_normal(JOINT_COUNT, np.float32) + steps.cumsum(axis=0)
    return pa.table(
        {
            "observation.state": pa.FixedSizeListArray.from_arrays(states.ravel(), JOINT_COUNT),
            "action": pa.FixedSizeListArray.from_arrays((states + steps).ravel(), JOINT_COUNT),
            "frame_index": np.arange(row_count),
            "index": np.arange(start, start + row_count),
        }
    )


def make_lists(rng: Generator, row_count: int, start: int) -> pa.Table:
    """Return the same vectors in lists whose type gives no length."""
    schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32())})
    return make_vectors(rng, row_count, start).cast(schema)
