"""Object stores on loopback: moto for S3, gcp-storage-emulator for GCS and Azurite for Azure.

Every URI names its endpoint and carries dummy or anonymous credentials, so no client looks for
defaults. Tests fill and inspect a bucket over plain HTTP, apart from the code under test.
"""

import base64
import hashlib
import hmac
import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from html import unescape
from importlib.util import find_spec
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from streamscale.output.manifest import MANIFEST_SUFFIX
from tests.s3 import KEY, REGION, SECRET
from tests.storage.proxy import Proxy
from tests.support import ROOT

ACCOUNT = "tester"
_ACCOUNT_KEY = b"a dummy key"

# The emulator's own server takes one connection at a time, and queues only five.
_GCS_SERVER = """
import logging, sys, threading
from functools import partial
from http.server import HTTPServer
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage
logging.disable()
RequestHandler.log_message = lambda *_: None
HTTPServer.request_queue_size = 128
server = HTTPServer(("127.0.0.1", 0), partial(RequestHandler, Storage(use_memory_fs=True)))
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"listens on http://127.0.0.1:{server.server_port}", flush=True)
sys.stdin.read()  # ends with the tests, however they end
"""


@dataclass(frozen=True)
class Bucket:
    port: int
    name: str = ""
    proxy_port: int | None = None
    """The port in its URIs, if that is not the store's own."""

    def create_sibling(self):
        bucket = replace(self, name=f"bucket-{uuid.uuid4().hex[:12]}")
        bucket.create()
        return bucket

    def route_through(self, proxy):
        return replace(self, proxy_port=proxy.server_port)

    def upload(self, directory, prefix):
        for file in directory.rglob("*"):
            if file.is_file():
                self.put(f"{prefix}/{file.relative_to(directory).as_posix()}", file.read_bytes())

    def read_objects(self):
        """Return every object but directory markers, and manifests, which hold version tags."""
        ignored = ("/", MANIFEST_SUFFIX)
        return {key: self.get(key) for key in self.keys() if not key.endswith(ignored)}

    def restore(self, contents):
        current_contents = self.read_objects()
        for key in current_contents.keys() - contents.keys():
            self.delete(key)
        for key, data in contents.items() - current_contents.items():
            self.put(key, data)

    @property
    def _authority(self):
        return f"127.0.0.1:{self.proxy_port or self.port}"

    def _send_request(self, method, path, data=None, **headers):
        headers = {"Content-Type": "application/octet-stream", **headers}
        request = Request(f"http://127.0.0.1:{self.port}/{path}", data, headers, method=method)
        with build_opener(ProxyHandler({})).open(request) as response:
            return response.read()


@dataclass(frozen=True)
class S3Bucket(Bucket):
    client: object = None
    secrets = (SECRET, quote(SECRET, safe=""))

    def build_uri(self, path):
        settings = f"endpoint_override={self._authority}&scheme=http&region={REGION}"
        return f"s3://{KEY}:{SECRET}@{self.name}/{path}?{settings}"

    def create(self):
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def keys(self):
        listing = self.client.list_objects_v2(Bucket=self.name)
        return [entry["Key"] for entry in listing.get("Contents", [])]


class GcsBucket(Bucket):
    secrets = ()

    def build_uri(self, path):
        return f"gs://anonymous@{self.name}/{path}?scheme=http&endpoint_override={self._authority}"

    def create(self):
        body = json.dumps({"name": self.name}).encode()
        self._send_request("POST", "storage/v1/b", body, **{"Content-Type": "application/json"})

    def put(self, key, data):
        """Upload as multipart, since the emulator's plain upload takes no empty object."""
        head = f"--_\r\nContent-Type: application/json\r\n\r\n{json.dumps({'name': key})}\r\n"
        head += "--_\r\nContent-Type: application/octet-stream\r\n\r\n"
        path = f"upload/storage/v1/b/{self.name}/o?uploadType=multipart"
        headers = {"Content-Type": "multipart/related; boundary=_"}
        self._send_request("POST", path, head.encode() + data + b"\r\n--_--", **headers)

    def get(self, key):
        return self._send_request("GET", f"{self._get_object_path(key)}?alt=media")

    def delete(self, key):
        self._send_request("DELETE", self._get_object_path(key))

    def keys(self):
        listing = json.loads(self._send_request("GET", f"storage/v1/b/{self.name}/o"))
        return [entry["name"] for entry in listing.get("items", [])]

    def _get_object_path(self, key):
        return f"storage/v1/b/{self.name}/o/{quote(key, safe='')}"


def create_sas_token(rights="rwdlac"):
    """Return an account's shared access signature, as Azure's documentation defines it."""
    fields = {"sp": rights, "ss": "b", "srt": "sco", "se": "2099-01-01T00:00:00Z"}
    fields["sv"] = "2019-12-12"
    signed = f"{ACCOUNT}\n{rights}\nb\nsco\n\n{fields['se']}\n\n\n{fields['sv']}\n"
    signature = hmac.digest(_ACCOUNT_KEY, signed.encode(), hashlib.sha256)
    return urlencode(fields | {"sig": base64.b64encode(signature)})


class AzureBucket(Bucket):
    secrets = (create_sas_token().partition("sig=")[2][:20], "sig=")

    def build_uri(self, path):
        hosts = "&".join(
            f"{service}_storage_authority={self._authority}" for service in ("blob", "dfs")
        )
        return f"abfs://{ACCOUNT}@{self.name}/{path}?{hosts}&enable_tls=false&{create_sas_token()}"

    def create(self):
        self._send_signed_request("PUT", "?restype=container&", b"")

    def put(self, key, data):
        self._send_signed_request("PUT", f"/{quote(key)}?", data, **{"x-ms-blob-type": "BlockBlob"})

    def get(self, key):
        return self._send_signed_request("GET", f"/{quote(key)}?")

    def delete(self, key):
        self._send_signed_request("DELETE", f"/{quote(key)}?")

    def keys(self):
        listing = self._send_signed_request("GET", "?restype=container&comp=list&").decode()
        return list(map(unescape, re.findall("<Name>(.*?)</Name>", listing)))

    def _send_signed_request(self, method, path, data=None, **headers):
        return self._send_request(
            method, f"{ACCOUNT}/{self.name}{path}{create_sas_token()}", data, **headers
        )


@contextmanager
def _run_server(command, **environment):
    """Yield the port of a server that prints its address, and exits when stdin closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        ports = (re.search(r"listens on \S+:(\d+)", line) for line in process.stdout)
        yield int(next(filter(None, ports))[1])


@pytest.fixture(scope="module")
def s3_store(s3):
    return S3Bucket(s3.port, client=s3.client)


@pytest.fixture(scope="module")
def gcs_store():
    if not find_spec("gcp_storage_emulator"):
        pytest.skip("gcp-storage-emulator is not installed")
    with _run_server([sys.executable, "-c", _GCS_SERVER]) as port:
        yield GcsBucket(port)


@pytest.fixture(scope="module")
def azure_store():
    search_path = os.pathsep.join([str(ROOT / ".venv/node_modules/.bin"), os.environ["PATH"]])
    if not (azurite := shutil.which("azurite-blob", path=search_path)):
        pytest.skip("Azurite is not installed")
    command = ["sh", "-c", '"$@" & cat; kill -9 $!', "sh"]
    command += [azurite, "--blobHost", "127.0.0.1", "--blobPort", "0", "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    accounts = f"{ACCOUNT}:{base64.b64encode(_ACCOUNT_KEY).decode()}"
    server = _run_server(command, AZURITE_ACCOUNTS=accounts, no_proxy="127.0.0.1")
    # Without the proxy, which spares it a needless "100 Continue", the client often stalls.
    with server as port, Proxy(port) as proxy:
        yield AzureBucket(port).route_through(proxy)
        proxy.shutdown()


@pytest.fixture(params=["s3", "gcs", "azure"])
def store(request):
    """A new, empty bucket in each store."""
    return request.getfixturevalue(f"{request.param}_store").create_sibling()
