"""Behavior that is specific to S3, or that one object store suffices to test."""

# ruff: noqa: F811
import json
import shlex
import signal
import subprocess
import threading
import uuid

import numpy as np
import pytest

import streamscale as ss
from streamscale.cli import run
from tests.s3 import KEY, REGION, SECRET, bucket, s3  # noqa: F401
from tests.storage.faults import make_files, read_tree, select_subtree
from tests.storage.proxy import DROP_BEFORE_REQUEST, DROP_DURING_RESPONSE, ErrorResponse, Proxy
from tests.support import COMMAND, ROOT, read_code_blocks

pytestmark = pytest.mark.usefixtures("s3")

STAGING_NAME = ".out.streamscale"


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
        proxy.shutdown()


@pytest.fixture
def source(tmp_path):
    return make_files(tmp_path / "in")


@pytest.fixture
def expected_tree(source, tmp_path):
    """The files that the same job writes to a local disk."""
    return scale_locally(source, tmp_path / "local")


@pytest.fixture
def expired_leases(tune):
    tune(lease_timeout_seconds=0)


def scale_locally(source, directory, **options):
    ss.scale(source, directory / "out", **options)
    return {path: data for path, data in read_tree(directory).items() if data is not None}


def with_settings(uri, s3, secret=SECRET):
    uri = uri.replace("s3://", f"s3://{KEY}:{secret}@")
    return f"{uri}?endpoint_override=127.0.0.1:{s3.port}&scheme=http&region={REGION}"


def test_fsspec_store_is_supported(source, tmp_path):
    pytest.importorskip("fsspec")
    uri = f"fsspec+memory:///{uuid.uuid4().hex}/out"
    scaler = ss.scale(source, uri)
    assert ss.load(f"{uri}.scaler.json").stats.equals(scaler.stats)
    assert ss.fit(uri).stats["std"].to_list() == pytest.approx([1, 1])


def test_fsspec_file_uri_is_local_path(source, expected_tree, tmp_path):
    ss.scale(f"fsspec+file://{source}", f"fsspec+file://{tmp_path}/job/out")
    assert select_subtree(read_tree(tmp_path / "job"), "out") == select_subtree(
        expected_tree, "out"
    )
    file = source / "k=0/0.parquet"
    with pytest.raises(ss.OptionError, match="never written to"):
        ss.scale(file, f"fsspec+file://{file}", overwrite=True)


def test_uri_settings_are_used_but_not_stored(s3, bucket, proxy, source, expected_tree, capsys):
    source_bucket = s3.create_bucket()
    s3.upload(source, source_bucket)
    scaler_bucket = s3.create_bucket()
    uris = [
        with_settings(uri, s3)
        for uri in (source_bucket, f"{bucket}/out", f"{scaler_bucket}/s.json")
    ]
    assert run(["scale", uris[0], "-o", uris[1], "--save", uris[2], "--json"]) == 0
    assert select_subtree(s3.read_objects(bucket), "out") == select_subtree(expected_tree, "out")
    stored = [*s3.read_objects(bucket).values(), s3.get(f"{scaler_bucket}/s.json")]
    assert not any(KEY.encode() in data for data in stored)
    assert json.loads(capsys.readouterr().out)["scaler"] == f"{scaler_bucket}/s.json"
    assert not proxy.requests  # the environment's endpoint


def test_commit_plan_omits_credentials_and_recovery_requires_them(
    s3, bucket, source, expected_tree, tmp_path, capsys, monkeypatch
):
    command = ["scale", str(source), "-o", str(tmp_path / "job" / "out")]
    save = ["--save", with_settings(f"{bucket}/s.json", s3)]
    with monkeypatch.context() as patch:
        patch.setattr(
            "streamscale.output.commit.Commit.apply_plan",
            lambda *_: signal.default_int_handler(2, None),
        )
        assert run([*command, *save]) == 130
    staged = select_subtree(read_tree(tmp_path / "job"), STAGING_NAME)
    assert "/plan.json" in staged
    assert not any(word.encode() in data for word in (KEY, "secret") for data in staged.values())
    assert run(command) == 1
    assert "only the same command" in capsys.readouterr().err
    assert run([*command, *save]) == 0
    assert s3.read_objects(bucket) == {"s.json": expected_tree["out.scaler.json"]}


@pytest.mark.parametrize("secret", [SECRET, "dummy@secret"])
@pytest.mark.parametrize("fault", ["missing", "damaged", "setting", "no bucket", "two slashes"])
def test_errors_name_location_without_credentials(s3, bucket, source, fault, secret):
    s3.put(f"{bucket}/damaged", b"PAR1 and no more")
    uri_by_fault = {"no bucket": f"{bucket}-absent/a", "two slashes": f"{bucket}/a//b"}
    uri = with_settings(uri_by_fault.get(fault, f"{bucket}/{fault}"), s3, secret)
    if fault == "setting":
        uri += "&colour=red"
    calls = [ss.fit, ss.load]
    if fault != "missing":
        calls.append(lambda uri: ss.scale(source, uri))
    for call in calls:
        with pytest.raises(ss.StreamscaleError, match=bucket) as exception_info:
            call(uri)
        error = exception_info.value
        while error:
            assert not any(word in repr(error) for word in (KEY, "secret"))
            error = error.__cause__ or error.__context__


def test_usage_error_omits_credentials(s3, bucket, capsys):
    assert run(["show", "scaler.json", with_settings(bucket, s3)]) == 2
    assert f"({bucket})" in capsys.readouterr().err


def test_missing_bucket_is_reported_and_not_created(s3, bucket, source, tmp_path):
    for output, save in ((f"{bucket}-x/out", None), (tmp_path / "out", f"{bucket}-x/s.json")):
        with pytest.raises(ss.StorageError, match=r"(?i)bucket does not exist"):
            ss.scale(source, output, save=save)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert f"{bucket[5:]}-x" not in [entry["Name"] for entry in s3.client.list_buckets()["Buckets"]]


def test_glob_lists_only_matching_directories(s3, bucket, proxy, source):
    s3.upload(source, f"{bucket}/in")
    s3.put(f"{bucket}/other/unrelated", b"")
    ss.fit(f"{bucket}/i*/*/*.parquet")
    listings = [request.path for request in proxy.requests if "list-type" in request.path]
    assert listings
    assert all("delimiter=/" in path and "other" not in path for path in listings)


@pytest.mark.parametrize("name", ["data", "data/k=0", "data/*/*.parquet", "data/k=0/0.parquet"])
def test_permissions_on_source_prefix_are_sufficient(s3, bucket, proxy, source, name):
    s3.upload(source, f"{bucket}/lake/data")
    allowed_prefix = "lake/data/k=0/" if "k=0" in name else "lake/data/"

    def reject_other_prefixes(request):
        key = request.path.removeprefix(f"/{bucket[5:]}/")
        if "list-type" in request.path:
            is_allowed = f"prefix={allowed_prefix}" in request.path
        else:  # without the right to list the whole bucket, an absent key is denied too
            is_allowed = key.startswith(allowed_prefix) and key in s3.read_objects(bucket)
        return None if is_allowed else ErrorResponse(403, "AccessDenied")

    proxy.select_fault = reject_other_prefixes
    assert ss.fit(f"{bucket}/lake/{name}").stats.equals(
        ss.fit(f"{source}{name.removeprefix('data')}").stats
    )
    with pytest.raises(ss.StorageError, match="ACCESS_DENIED"):
        ss.fit(f"{bucket}/lake")


def test_oversized_upload_is_rejected_before_any_write(s3, bucket, proxy, large_file, tune):
    tune(max_upload_bytes=10 << 20)
    with pytest.raises(ss.OptionError, match="part_size="):
        ss.scale(large_file, f"{bucket}/out")
    assert not any(request.is_write for request in proxy.requests)
    ss.scale(large_file, f"{bucket}/out", part_size=10 << 20)
    assert len(select_subtree(s3.read_objects(bucket), "out")) == 4


@pytest.fixture
def large_file(write):
    """24 MB in 60 column chunks."""
    columns = np.random.default_rng(0).random((6, 500_000))
    table = dict(zip("abcdef", columns, strict=True))
    return write(table, row_group_size=50_000, use_dictionary=False, compression="none")


def test_copied_chunk_larger_than_a_task_is_read_in_parts(s3, bucket, write, tmp_path, tune):
    tune(rewrite_task_bytes=16 << 10)
    values = np.random.default_rng(0).random((2, 20_000))
    file = write({"x": values[0], "copied": values[1]})
    s3.put(f"{bucket}/in.parquet", file.read_bytes())
    ss.scale(f"{bucket}/in.parquet", f"{bucket}/out", columns="x")
    assert s3.get(f"{bucket}/out") == scale_locally(file, tmp_path / "local", columns="x")["out"]


def test_only_required_ranges_are_fetched_in_few_requests(s3, bucket, proxy, large_file, tmp_path):
    uri = f"{bucket}/large.parquet"
    s3.put(uri, large_file.read_bytes())

    def measure_requests(job):
        proxy.requests.clear()
        job()
        sizes = [request.received_bytes for request in proxy.requests if request.headers["Range"]]
        return len(sizes), sum(sizes) / large_file.stat().st_size

    request_count, fetched_fraction = measure_requests(lambda: ss.fit(uri, columns=["b", "c"]))
    assert request_count <= 12
    assert 0.33 < fetched_fraction < 0.35
    request_count, fetched_fraction = measure_requests(
        lambda: ss.fit(large_file).transform_files(uri, tmp_path / "out")
    )
    assert request_count <= 5
    assert 0.99 < fetched_fraction < 1.01


@pytest.mark.parametrize(("max_copy_bytes", "upload_count"), [(5 << 30, 1), (1 << 20, 2)])
def test_large_file_uses_multipart_upload(
    s3, bucket, proxy, large_file, tmp_path, monkeypatch, tune, max_copy_bytes, upload_count
):
    expected = scale_locally(large_file, tmp_path / "local")
    tune(s3_max_copy_bytes=max_copy_bytes)
    monkeypatch.delattr("streamscale.storage.sinks._DiskSink")
    ss.scale(large_file, f"{bucket}/out")
    parts = [request.sent_bytes for request in proxy.requests if "partNumber" in request.path]
    assert len(parts) == 3 * upload_count
    assert max(parts) < 11 << 20
    assert s3.read_objects(bucket) == expected
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=bucket[5:])


@pytest.mark.parametrize("fault", [DROP_BEFORE_REQUEST, DROP_DURING_RESPONSE])
def test_dropped_connections_are_retried(s3, bucket, proxy, large_file, tmp_path, fault):
    uri = f"{s3.create_bucket()}/large.parquet"
    s3.put(uri, large_file.read_bytes())
    dropped = set()

    def drop_first_of_each_type(request):
        words = [word for word in ("partNumber", "uploadId", "list-type") if word in request.path]
        is_copy = "x-amz-copy-source" in request.headers
        is_data = "=4-" in str(request.headers)
        request_type = (request.method, is_copy, is_data, *words)
        if request_type in dropped:
            return None
        dropped.add(request_type)
        return fault

    proxy.select_fault = drop_first_of_each_type
    ss.scale(uri, f"{bucket}/out")
    assert len(dropped) >= 9
    assert s3.get(f"{bucket}/out") == scale_locally(large_file, tmp_path / "local")["out"]


def test_persistent_connection_failure_raises_and_job_resumes(
    s3, bucket, proxy, source, expected_tree, capsys, tune
):
    tune(s3_max_attempts=1)
    source_bucket = s3.create_bucket()
    s3.upload(source, source_bucket)

    def drop_last_file(request):
        is_writing = any("receipts/" in past.path and past.is_write for past in proxy.requests)
        if is_writing and request.method == "GET" and "/1.parquet" in request.path:
            return DROP_DURING_RESPONSE
        return None

    proxy.select_fault = drop_last_file
    command = ["scale", source_bucket, "-o", f"{bucket}/out", "--threads", "1"]
    assert run(command) == 1
    assert f"cannot read {source_bucket}/k=1/1.parquet" in capsys.readouterr().err
    assert all(key.startswith(STAGING_NAME) for key in s3.read_objects(bucket))
    proxy.select_fault = lambda request: None
    assert run([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["reused"] == 2
    assert select_subtree(s3.read_objects(bucket), "out") == select_subtree(expected_tree, "out")


@pytest.mark.usefixtures("expired_leases")
@pytest.mark.parametrize(("signal_name", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_job_blocked_on_store_stops_within_one_second(
    s3, bucket, proxy, source, expected_tree, signal_name, status
):
    reached = threading.Event()
    resume = threading.Event()

    def wait_on_success_file(request):
        if request.is_write and request.path.endswith("/out/_SUCCESS"):
            reached.set()
            resume.wait()
            return DROP_BEFORE_REQUEST
        return None

    proxy.select_fault = wait_on_success_file
    process = subprocess.Popen(
        [*COMMAND, "scale", source, "-o", f"{bucket}/out"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert reached.wait(120)
        process.send_signal(getattr(signal, signal_name))
        assert process.wait(timeout=1) == status
    finally:
        process.kill()
        resume.set()
    ss.scale(source, with_settings(f"{bucket}/out", s3))
    assert s3.read_objects(bucket) == expected_tree


def test_manual_examples_run(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "test"):
        s3.put(f"{bucket}/{name}/0.parquet", (ROOT / "data" / f"{name}.parquet").read_bytes())
    for language, code, _ in read_code_blocks("docs/object-stores.md"):
        code = code.replace("s3://houses", bucket).replace("127.0.0.1:9000", f"127.0.0.1:{s3.port}")
        if language == "python":
            exec(code, {})
        elif language == "sh":
            command = f'streamscale() {{ {shlex.join(COMMAND)} "$@"; }}\n{code}'
            subprocess.run(["bash", "-ec", command], check=True)
    assert {"train_scaled/_SUCCESS", "test_scaled/_SUCCESS"} <= s3.read_objects(bucket).keys()
