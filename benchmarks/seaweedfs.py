"""This module runs SeaweedFS, a real S3 server, with made-up keys for the benchmarks and the tests."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# These keys are made up. The first pair may do anything, and the second may only read.
KEYS = ("test-writer", "secret-of-the-writer")
READER_KEYS = ("test-reader", "secret-of-the-reader")
BUCKET = "data"
PUBLIC_BUCKET = "public"


def find_weed():
    """Return the path of SeaweedFS's program, on PATH or in .venv-s3, or None."""
    return shutil.which("weed") or shutil.which(Path(__file__).parents[1] / ".venv-s3" / "bin" / "weed")


def aws_environment(endpoint, keys=KEYS):
    """Return variables that point a client at `endpoint`, and away from the user's files and the metadata address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": keys[0],
        "AWS_SECRET_ACCESS_KEY": keys[1],
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def weed_command(folder, host, ports):
    """Write the server's logins into `folder`, and return its command. It needs eight ports, with S3's first."""
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for (key, secret), actions in ((KEYS, ["Admin", "Read", "Write", "List"]), (READER_KEYS, ["Read", "List"]))
    ]
    identities.append({"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]})
    config = Path(folder, "s3.json")
    config.write_text(json.dumps({"identities": identities}))
    names = []
    for part in ("s3", "master", "volume", "filer"):
        names += [f"{part}.port", f"{part}.port.grpc"]
    return [
        *(str(find_weed()), "server", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}", "-master.telemetry=false"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.preStopSeconds=0"),
        *("-s3", "-s3.port.iceberg=0", "-s3.iam=false", f"-s3.config={config}"),
        *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]


def client_of(endpoint):
    """Return an S3 client that has the writer's keys, and uses no proxy and no retries."""
    from botocore.config import Config
    from botocore.session import Session

    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required", proxies={})
    keys = {"aws_access_key_id": KEYS[0], "aws_secret_access_key": KEYS[1]}
    return Session().create_client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


def make_buckets(client, names=(BUCKET, PUBLIC_BUCKET)):
    """Create the buckets and write an object to each. Retry for two minutes, since the server may be starting."""
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 120
    for name in names:
        while True:
            try:
                with suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
                    client.create_bucket(Bucket=name)
                client.put_object(Bucket=name, Key="started", Body=b"started" * 1000)
                break
            except (BotoCoreError, ClientError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)


@contextmanager
def seaweedfs():
    """Run a server on free loopback ports, and give its endpoint once it has its buckets."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [listener.getsockname()[1] for listener in sockets]
    # The folder needs a short path, because the server's Unix sockets lie in it.
    with tempfile.TemporaryDirectory(prefix="weed-") as folder, open(f"{folder}/log", "wb") as log:
        process = subprocess.Popen(weed_command(folder, "127.0.0.1", ports), stdout=log, stderr=log, cwd=folder)
        try:
            endpoint = f"http://127.0.0.1:{ports[0]}"
            make_buckets(client_of(endpoint))
            yield endpoint
        finally:
            process.kill()
            process.wait()
            for port in ports:
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()
