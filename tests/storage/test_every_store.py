"""Each test here runs against S3, GCS and Azure."""

# ruff: noqa: F401, F811
import gc
import gzip
import itertools
import json
import re
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import streamscale as ss
from streamscale.cli import run
from streamscale.storage.staging import StagingDirectory
from tests.s3 import s3
from tests.storage.faults import make_files, read_tree, select_output_and_scaler, select_subtree
from tests.storage.proxy import ErrorResponse, Proxy, run_in_subprocess
from tests.stores import ACCOUNT, azure_store, create_sas_token, gcs_store, s3_store, store


@pytest.fixture
def proxy(store):
    with Proxy(store.port) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture
def source(tmp_path):
    return make_files(tmp_path / "in")


@pytest.fixture
def expired_leases(tune):
    tune(lease_timeout_seconds=0)


def scale_locally(source, tmp_path, **options):
    """Return the files that the same job writes to a local disk."""
    ss.scale(source, tmp_path / "local" / "out", **options)
    return {path: data for path, data in read_tree(tmp_path / "local").items() if data is not None}


def select_output_and_scaler_id(tree):
    """Omit the rest of the scaler file, which depends on its sources' version tags."""
    return select_subtree(tree, "out"), json.loads(tree["out.scaler.json"])["id"]


def call_after_first_checkpoint(monkeypatch, action):
    original = StagingDirectory.save_checkpoint
    call_counter = itertools.count()

    def save_checkpoint(staging, checkpoint):
        original(staging, checkpoint)
        if next(call_counter) == 0:
            action()

    monkeypatch.setattr(StagingDirectory, "save_checkpoint", save_checkpoint)


@pytest.mark.parametrize("name", ["", "/", "/k=0/0.parquet", "/*/[01].parquet", "/**/?.parquet"])
def test_output_matches_local_output(store, source, write, tmp_path, name):
    write({"x": [5.0], "y": [6.0]}, "in/7.parquet")
    write({"x": [7.0], "y": [8.0]}, "in/more/deep/8.parquet")
    (source / "_temporary").mkdir()
    (source / "_temporary" / "0.parquet").write_text("not data")
    store.upload(source, "in")
    store.put("in-old/0.parquet", b"a sibling that sorts first")
    ss.scale(store.build_uri(f"in{name}"), store.build_uri("job/out"))
    tree = {path.removeprefix("job/"): data for path, data in store.read_objects().items()}
    assert select_output_and_scaler_id(tree) == select_output_and_scaler_id(
        scale_locally(f"{source}{name}", tmp_path)
    )


def test_hive_keys_and_special_characters_are_preserved(store, write, tmp_path):
    for index, key in enumerate([*range(9), "a%20b", "c d+é", "01001"]):
        write({"x": [index, 2.0 * index + 1]}, f"in/zip={key}/day=1/part.parquet")
    store.upload(tmp_path / "in", "in")
    ss.scale(store.build_uri("in"), store.build_uri("out"), by="zip")
    assert select_output_and_scaler_id(store.read_objects()) == select_output_and_scaler_id(
        scale_locally(tmp_path / "in", tmp_path, by="zip")
    )


@pytest.mark.parametrize(("name", "compress"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
def test_csv_is_read(store, tmp_path, name, compress):
    store.put(name, compress(b"x;zip\n1,5;01001\n2,5;01002\n"))
    scaler = ss.scale(store.build_uri(name), tmp_path / "out.parquet")
    assert scaler.stats.select("column", "mean").rows() == [("x", 2.0)]


def test_scaler_file_round_trips(store, source):
    scaler = ss.fit(source)
    uri = store.build_uri("scaler.json")
    scaler.save(uri)
    assert ss.load(uri).stats.equals(scaler.stats)
    assert run(["fit", str(source), "--method", "minmax", "-o", uri]) == 1
    assert run(["fit", str(source), "--method", "minmax", "-o", uri, "--overwrite"]) == 0
    assert ss.load(uri).stats["method"][0] == "minmax"
    assert list(store.read_objects()) == ["scaler.json"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["", "k=0/0.parquet"])
def test_directory_of_foreign_files_is_preserved(store, source, name, overwrite):
    store.upload(source, "out/2024")
    store.put("out-old/notes.txt", b"a sibling that sorts first")
    before = store.read_objects()
    with pytest.raises(ss.ExistsError, match=r"overwrite=True|did not put there"):
        ss.scale(source / name, store.build_uri("out"), overwrite=overwrite)
    with pytest.raises(ss.ExistsError, match="is a directory"):
        ss.fit(source).save(store.build_uri("out"))
    assert store.read_objects() == before


def test_overwrite_replaces_output_unless_it_has_foreign_files(store, source, tmp_path):
    ss.scale(source, store.build_uri("out"))
    store.put("out/k=1/deep/notes.txt", b"mine")
    before = store.read_objects()
    with pytest.raises(ss.ExistsError, match=r"notes\.txt"):
        ss.scale(source / "k=0", store.build_uri("out"), "minmax", overwrite=True)
    assert store.read_objects() == before
    store.delete("out/k=1/deep/notes.txt")
    ss.scale(source / "k=0", store.build_uri("out"), "minmax", overwrite=True)
    assert store.read_objects() == scale_locally(source / "k=0", tmp_path, method="minmax")


def test_input_is_never_overwritten(store, source):
    store.upload(source, "in")
    for output in ("in/out", "in", "in/k=0/0.parquet"):
        with pytest.raises(ss.OptionError, match="never written to"):
            ss.scale(store.build_uri("in"), store.build_uri(output), overwrite=True)
    with pytest.raises(ss.OptionError, match="name an output inside it"):
        ss.fit(source).transform_files(source, store.build_uri(""), overwrite=True)


def test_output_without_success_file_is_not_read(store, source):
    ss.scale(source, store.build_uri("out"))
    store.delete("out/_SUCCESS")
    for name in ("out", "out/k=0", "out/*/*.parquet", "out/k=0/0.parquet"):
        with pytest.raises(ss.DataError, match="without _SUCCESS"):
            ss.fit(store.build_uri(name))


def test_missing_bucket_is_reported_and_not_created(store, source):
    absent = replace(store, name=f"{store.name}-x")
    for job in (ss.fit, lambda uri: ss.scale(source, uri), ss.fit(source).save):
        with pytest.raises(ss.StorageError, match=absent.name):
            job(absent.build_uri("a/out"))
    with pytest.raises(Exception, match=r"404|NoSuchBucket"):
        absent.keys()


def test_azure_container_follows_host_in_path(azure_store, source, tmp_path):
    container = azure_store.create_sibling()
    container.upload(source, "in")
    uri = f"abfs://{ACCOUNT}@127.0.0.1:{container.proxy_port}/{container.name}/{{}}?enable_tls=false&{create_sas_token()}"
    ss.scale(uri.format("in"), uri.format("out"))
    assert select_output_and_scaler_id(container.read_objects()) == select_output_and_scaler_id(
        scale_locally(source, tmp_path)
    )
    with pytest.raises(ss.OptionError, match="name an output inside it"):
        ss.fit(source).transform_files(source, uri.format(""))


def test_object_changed_during_job_raises(store, source, monkeypatch):
    store.upload(source, "in")
    other = (source / "k=0" / "2.parquet").read_bytes()
    call_after_first_checkpoint(monkeypatch, lambda: store.put("in/k=0/0.parquet", other))
    with pytest.raises(ss.StorageError, match=r"0\.parquet changed during the job"):
        ss.scale(store.build_uri("in"), store.build_uri("out"), threads=1)
    assert select_output_and_scaler(store.read_objects()) == ({}, None)


def test_no_secret_leaks_when_any_request_is_denied(store, proxy, source, capfd):
    if not store.secrets:
        pytest.skip("its URIs contain no secrets")
    store.put("in/a.csv", b"x\n1\n2\n")
    store.put("in/a.parquet", (source / "k=0" / "0.parquet").read_bytes())
    make_uri = store.route_through(proxy).build_uri
    tracebacks = []

    def run_until_denied(step):
        proxy.requests.clear()
        proxy.select_fault = lambda _: (
            ErrorResponse(403, "AccessDenied") if proxy.requests[step:] else None
        )
        ss.fit(make_uri("in/a.csv"))
        ss.scale(make_uri("in/a.parquet"), make_uri(f"{step}/out"), threads=1)

    run_until_denied(1000)
    first_step_by_request_type = {
        (request.method, re.sub(r"[0-9a-f]{24,}|blockid=[^&]*", "", request.path)): step
        for step, request in reversed(list(enumerate(proxy.requests)))
    }
    for step in first_step_by_request_type.values():
        try:
            run_until_denied(step)
        except ss.StorageError as error:
            tracebacks.append("".join(traceback.format_exception(error)))
    gc.collect()  # pyarrow logs from destructors
    text = "".join([*tracebacks, *capfd.readouterr()])
    assert len(tracebacks) > 15
    assert [secret for secret in store.secrets if secret in text] == []


def test_throttled_requests_are_retried(store, proxy, source, tmp_path):
    deadlines = []

    def throttle_uploads(request):
        if request.is_write and "/parts/" in request.path and not deadlines:
            deadlines.append(time.monotonic() + 10)
        return (
            ErrorResponse(503, "SlowDown")
            if deadlines and time.monotonic() < deadlines[0]
            else None
        )

    proxy.select_fault = throttle_uploads
    run_in_subprocess("scale", source, "-o", store.route_through(proxy).build_uri("out"))
    assert deadlines
    assert store.read_objects() == scale_locally(source, tmp_path)


@pytest.mark.usefixtures("expired_leases")
@pytest.mark.parametrize(("is_single_file", "has_previous_output"), [(False, True), (True, False)])
def test_kill_before_any_request_is_atomic_and_recoverable(
    store, proxy, tmp_path, is_single_file, has_previous_output
):
    source = make_files(tmp_path / "in", 2)
    if is_single_file:
        source /= "k=0/0.parquet"
    options = ["--threads", "1"]
    if has_previous_output:
        ss.scale(source, store.build_uri("out"), "minmax")
        options.append("--overwrite")
    before = store.read_objects()
    states = proxy.record_states(store)
    run_in_subprocess("scale", source, "-o", store.route_through(proxy).build_uri("out"), *options)
    after = store.read_objects()
    assert after == scale_locally(source, tmp_path)
    assert len(states) > 8

    for state in states.values():
        if "out" in state or "out/_SUCCESS" in state:
            assert select_output_and_scaler(state) in (
                select_output_and_scaler(before),
                select_output_and_scaler(after),
            )
        elif has_previous_output:
            assert {*before.values()} - {b""} <= {*state.values()}
        store.restore(state)
        status = run(["scale", str(source), "-o", store.build_uri("out"), *options])
        assert status == 0 or (
            select_output_and_scaler(state) == select_output_and_scaler(after)
            and not has_previous_output
        ), sorted(state)
        assert store.read_objects() == after, sorted(state)


def test_exactly_one_concurrent_job_succeeds(store, source, tmp_path):
    methods = ["standard", "minmax", "maxabs"]
    with ThreadPoolExecutor(3) as pool:
        jobs = {
            name: pool.submit(ss.scale, source, store.build_uri("out"), name) for name in methods
        }
    (winner,) = [m for m, job in jobs.items() if not isinstance(job.exception(), ss.ExistsError)]
    assert store.read_objects() == scale_locally(source, tmp_path, method=winner)


def test_second_job_on_locked_output_fails(store, source, tmp_path, monkeypatch):
    def run_second_job():
        with pytest.raises(ss.ExistsError, match="another job is writing"):
            ss.scale(source, store.build_uri("out"), "minmax", overwrite=True)

    call_after_first_checkpoint(monkeypatch, run_second_job)
    ss.scale(source, store.build_uri("out"))
    assert store.read_objects() == scale_locally(source, tmp_path)


@pytest.mark.usefixtures("expired_leases")
def test_job_with_expired_lease_does_not_publish(store, source, tmp_path, monkeypatch, tune):
    tune(heartbeat_interval_seconds=1000)
    call_after_first_checkpoint(monkeypatch, lambda: ss.scale(source, store.build_uri("out")))
    with pytest.raises(ss.ExistsError, match="another job"):
        ss.scale(source / "k=0" / "0.parquet", store.build_uri("out"), "minmax", overwrite=True)
    assert store.read_objects() == scale_locally(source, tmp_path)
