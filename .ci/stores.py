"""Write to and read from real S3 and Azure servers, on loopback and with static credentials.

python stores.py KRONFUSION WEED AZURITE_BLOB
"""

import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from azure.core.exceptions import AzureError
from azure.storage.blob import BlobServiceClient

BINARY, WEED, AZURITE = sys.argv[1:]
ACCOUNT, SECRET = "tester", base64.b64encode(b"a secret for loopback").decode()
Environment = dict[str, str]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def server(command: list[str], environment: Environment, make_bucket: Callable[[], object]) -> Iterator[None]:
    """Runs a server, from when it can make a bucket."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | environment, stdout=quiet, stderr=quiet) as process:
        try:
            for attempts_left in reversed(range(120)):
                try:
                    make_bucket()
                    break
                except (subprocess.CalledProcessError, AzureError):
                    if not attempts_left or process.poll() is not None:
                        raise
                    time.sleep(0.5)
            yield
        finally:
            process.kill()


def round_trip(url: str, environment: Environment, secret_name: str, folder: Path) -> None:
    def run(*words: str, status: int = 0, secret: str = SECRET) -> str:
        variables = environment | {secret_name: secret}
        ran = subprocess.run([BINARY, *words, "-q"], env=variables, capture_output=True, text=True, timeout=600)
        if ran.returncode != status or secret in ran.stderr or len(ran.stderr.splitlines()) > 1:
            sys.exit(f"{words} ended with status {ran.returncode}: {ran.stderr}")
        return ran.stderr if status else ran.stdout

    def expect(holds: bool, what: str) -> None:
        if not holds:
            sys.exit(f"{url}: {what}")

    grams = []
    for root in (url, str(folder)):
        # The larger part is uploaded in pieces.
        for day, n in ((1, "4400"), (2, "30")):
            (folder / "days" / f"day={day}").mkdir(parents=True, exist_ok=True)
            output = f"{root}/days/day={day}/a b.parquet"
            run("simulate", "--shape=32,32", "--dtype=f64", "-n", n, "-o", output, "--overwrite")
        run("grams", f"{root}/days", "-o", f"{root}/grams.parquet", "--overwrite")
        grams.append(json.loads(run("grams", f"{root}/grams.parquet", "--format=json"))["grams"])
    expect(grams[0]["n"] == 4430 and np.allclose(grams[0]["gram"], grams[1]["gram"], rtol=1e-10), "the Grams differ")
    expect("exists already" in run("grams", f"{url}/days", "-o", f"{url}/grams.parquet", status=1), "overwriting")
    expect("does not exist" in run("grams", f"{url}-absent/days/", status=1), "a missing bucket")
    wrong = base64.b64encode(b"another secret").decode()
    expect("access was denied" in run("grams", f"{url}/days/", status=1, secret=wrong), "a wrong key")


def seaweedfs(folder: Path) -> None:
    services = [f"{service}.port{grpc}" for service in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    command = [WEED, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [f"-{service}={port}" for service, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    environment = {"AWS_ACCESS_KEY_ID": ACCOUNT, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": endpoint}
    put = ["curl", "-fsX", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", f"{ACCOUNT}:{SECRET}", f"{endpoint}/lab"]
    with server(command, environment, lambda: subprocess.run(put, check=True)):
        round_trip("s3://lab", environment, "AWS_SECRET_ACCESS_KEY", folder)


def azurite(folder: Path) -> None:
    (port,) = free_ports(1)
    command = [AZURITE, "--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
    client = BlobServiceClient(endpoint, {"account_name": ACCOUNT, "account_key": SECRET}, retry_total=0)
    with server(command, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{SECRET}"}, lambda: client.create_container("lab")):
        environment = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT, "AZURE_STORAGE_ENDPOINT": endpoint}
        round_trip("az://lab", environment, "AZURE_STORAGE_ACCOUNT_KEY", folder)


if __name__ == "__main__":
    for store in (seaweedfs, azurite):
        with tempfile.TemporaryDirectory() as scratch:
            store(Path(scratch))
    print("stores: 2 passed, 0 failed")
