"""Write one release's stored formats: `python -m tests.compatibility.write_samples DIRECTORY`.

Run it with that release first on `PYTHONPATH`, and commit the result under `samples/`.
"""

import contextlib
import datetime
import io
import json
import pickle
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streamscale as ss
from streamscale.cli import run
from streamscale.sklearn import StreamScaler
from tests.storage.faults import kill_process, run_with_fault

DIRECTORY_PLACEHOLDER = "{directory}"
"""Replaces the absolute path of a job's directory in its staged plan."""

FIT_OPTIONS = {
    "standard": {},
    "pipelines": {
        "method": {"price": "fill(median) | log1p | robust", "size": "quantile(n=20)"},
        "missing_values": {"size": -1},
        "label": "rooms",
    },
    "text_keys": {"by": "region", "where": "size > 30"},
    "typed_keys": {"by": ["rooms", "listed"], "method": "minmax", "on_unseen": "global"},
    "partition_keys": {"by": "day", "weights": "size", "where": "size > 0"},
    "vectors": {"method": {"embedding": "standard"}, "columns": ["embedding", "price"]},
}

JSON_COMMANDS = {
    "fit --dry-run": "fit source -o s.json --dry-run",
    "fit": "fit source/day=1 -o s.json",
    "fit --by": "fit source/day=2 -o by.json --by region",
    "fit second": "fit source/day=2 -o second.json",
    "show": "show s.json",
    "show --by": "show by.json",
    "update": "update s.json source/day=2 -o updated.json",
    "merge": "merge s.json second.json -o merged.json",
    "scale --dry-run": "scale source -o scaled --dry-run",
    "scale": "scale source -o scaled",
    "transform --dry-run": "transform s.json source -o transformed --dry-run",
    "transform": "transform s.json source -o transformed",
    "transform --incremental": "transform s.json source -o incremental --incremental",
    "inverse": "inverse s.json transformed -o restored",
    "check": "check s.json source/day=2 --significance 1 --max-shift 0.001",
    "check --by": "check by.json source/day=1 --significance 1 --max-shift 0.001",
    "report": "report s.json -o report.html",
}
_USER_KEYED_OBJECTS = ("columns", "left", "keys", "group")


def build_table(day, row_count=40):
    random = np.random.default_rng(day)
    sizes = random.uniform(20, 200, row_count).astype("float32")
    sizes[::10] = -1
    if day == 1:
        bonuses = pa.nulls(row_count, pa.float64())
    else:
        bonuses = random.normal(5, 2, row_count)
    return pa.table(
        {
            "price": pa.array(random.lognormal(12, 1, row_count), mask=np.arange(row_count) == 3),
            "size": sizes,
            "rooms": np.arange(row_count) % 4 + 1,
            "has_garden": np.arange(row_count) % 2,
            "bonus": bonuses,
            "serial": 2**60 + np.arange(row_count) + day * 100,
            "region": ["north", "07", "7", None] * (row_count // 4),
            "listed": [datetime.date(2024, 1, 1 + index % 2) for index in range(row_count)],
            "embedding": random.normal(size=(row_count, 3)).tolist(),
        }
    )


def list_key_paths(value, prefix="", has_user_keys=False):
    """Return the dotted path of every key in a JSON value, with `*` for column names."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= list_key_paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}.*" if has_user_keys else f"{prefix}.{key}"
            paths.add(path)
            paths |= list_key_paths(item, path, key in _USER_KEYED_OBJECTS)
    return paths


def collect_json_keys(source):
    """Run every `--json` command on a copy of `source`, and return the key paths of each."""
    key_paths = {}
    with TemporaryDirectory() as directory, contextlib.chdir(directory):
        shutil.copytree(source, "source")
        for name, command in JSON_COMMANDS.items():
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                run([*command.split(), "--json"])
            key_paths[name] = sorted(list_key_paths(json.loads(stdout.getvalue())))
    return key_paths


def write_sources(directory):
    for day in (1, 2):
        path = directory / "source" / f"day={day}" / "part.parquet"
        path.parent.mkdir(parents=True)
        pq.write_table(build_table(day), path)
    (directory / "train.csv").write_text("code;weight\n01;1,5\n02;2,25\n01;4,0\n02;8,5\n")


def write_scalers(directory):
    source = directory / "source"
    scalers = {name: ss.fit(source, **options) for name, options in FIT_OPTIONS.items()}
    scalers["null_column"] = ss.fit(source / "day=1")
    scalers["null_column_updated"] = scalers["null_column"].update(source / "day=2")
    for name, scaler in scalers.items():
        scaler.save(directory / "scalers" / f"{name}.json")
        expected = pa.table(scaler.scan(source).collect().select(scaler.columns))
        pq.write_table(expected, directory / "scalers" / f"{name}.parquet")
    ss.fit(directory / "train.csv", by="code").save(directory / "scalers" / "text_file.json")


def write_pickles(directory):
    frame = build_table(2).select(["price", "size", "rooms"]).to_pandas()
    objects = {
        "scaler": ss.fit(frame, "fill(0) | robust"),
        "frame": StreamScaler("minmax", columns=["size", "price"]).fit(frame),
        "array": StreamScaler().fit(frame.to_numpy()),
        "given": StreamScaler.from_scaler(ss.fit(frame)),
        "unfitted": StreamScaler("maxabs"),
    }
    (directory / "pickles").mkdir()
    for name, value in objects.items():
        (directory / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if name == "unfitted":
            value.fit(frame)
        features = frame.to_numpy() if name == "array" else frame
        expected = np.asarray(value.transform(features), float)
        np.save(directory / "pickles" / f"{name}.npy", expected)


def write_outputs(directory):
    source = directory / "source"
    scaler_path = directory / "scalers" / "standard.json"
    ss.load(scaler_path).transform_files(source, directory / "incremental", incremental=True)

    # Each job is killed just before it creates the named file.
    for name, file_name in (("writing", "plan.json"), ("committing", "out.scaler.json")):
        job_directory = directory / f"interrupted_{name}"
        arguments = ["scale", source, "-o", job_directory / "out"]
        assert run_with_fault(arguments, kill_process, path_suffix=file_name) == -9
        for path in job_directory.rglob("*"):
            if path.is_file() and path.read_bytes().startswith(b'{"job"'):
                path.write_text(path.read_text().replace(str(job_directory), DIRECTORY_PLACEHOLDER))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    write_sources(output_directory)
    write_scalers(output_directory)
    write_pickles(output_directory)
    write_outputs(output_directory)
    json_keys = collect_json_keys(output_directory / "source")
    (output_directory / "json_keys.json").write_text(json.dumps(json_keys, indent=1) + "\n")
