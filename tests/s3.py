"""A real S3 server on loopback. Import both fixtures: `from tests.s3 import bucket, s3`.

pyarrow asks AWS for a bucket's region only when it has neither a region nor an endpoint, and
the metadata service for keys only when it has none. The environment set here gives all three.
"""

import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from functools import cached_property

import pytest

from streamscale.output.manifest import MANIFEST_SUFFIX

KEY = "DUMMYKEYID"
SECRET = "dummy/secret+key"
REGION = "us-east-1"

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()  # ends with the tests, however they end
"""


@dataclass
class S3:
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        import boto3

        return boto3.session.Session(KEY, SECRET, None, REGION).client(
            "s3", endpoint_url=self.endpoint
        )

    def create_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def put(self, uri, data):
        self.client.put_object(**_parse_uri(uri), Body=data)

    def get(self, uri):
        return self.client.get_object(**_parse_uri(uri))["Body"].read()

    def delete(self, uri):
        self.client.delete_object(**_parse_uri(uri))

    def upload(self, directory, uri):
        for file in directory.rglob("*"):
            if file.is_file():
                self.put(f"{uri}/{file.relative_to(directory).as_posix()}", file.read_bytes())

    def read_objects(self, uri):
        """Return every object below `uri`, directory markers too, by its relative key."""
        name, prefix = _parse_uri(uri + "/").values()
        listing = self.client.list_objects_v2(Bucket=name, Prefix=prefix).get("Contents", [])
        keys = [entry["Key"].removeprefix(prefix) for entry in listing]
        keys = [key for key in keys if not key.endswith(MANIFEST_SUFFIX)]  # it holds version tags
        return {key: self.get(f"{uri}/{key}") for key in keys}


def _parse_uri(uri):
    name, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": name, "Key": key}


@pytest.fixture(scope="module")
def s3():
    """The server. Processes that start after it inherit its endpoint and keys."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", _SERVER], **pipes) as process:
            try:
                server = S3(int(process.stdout.readline()))
                patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
                yield server
            finally:
                process.kill()


@pytest.fixture
def bucket(s3):
    """The URI of a new, empty bucket."""
    return s3.create_bucket()
