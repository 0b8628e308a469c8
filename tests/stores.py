"""Storage for tests, on loopback: a real S3 server, and an HTTP file server that can be made to fail."""

import atexit
import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from programs import from_conda_forge

START_SECONDS = 180

# With these, a fault is reported in a moment rather than after the usual retries.
IMPATIENT = {"SHARDLINE_STORAGE_ATTEMPTS": "2", "SHARDLINE_STORAGE_TIMEOUT": "5"}


class FileServer(ThreadingHTTPServer):
    """Serves a folder at `url`. The switches apply to requests whose path holds `only`, and may change at any time.

    outage: answer 503. cut: close the connection halfway through a body. Each is True, or a count of requests.
    ranges: False ignores the Range header. etags: False sends neither an ETag nor a time.
    trickle: True sends each body of over a byte very slowly, and sets `stalled`.
    stall(): hold requests until release(); `stalled` is set once one is held.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.outage, self.cut, self.ranges, self.etags, self.only = False, False, True, True, ""
        self.trickle = False
        self.signature = None  # a query that every request must have
        self.login = None  # the Authorization header that every request must have
        self.moved_to = self.url  # where /moved/ redirects to
        self.logins = []  # the Authorization header of each request
        self.sent = []  # the path, start and end of each body
        self.stalled, self.flowing, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self.flowing.set()

    def stall(self):
        self.stalled.clear()
        self.flowing.clear()

    def release(self):
        self.flowing.set()

    def trips(self, switch):
        with self._lock:
            value = getattr(self, switch)
            if value and value is not True:
                setattr(self, switch, value - 1)
            return bool(value)

    def handle_error(self, *_):
        """A client may hang up at any time."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        faulty, file = server.only in url.path, server.folder / unquote(url.path).lstrip("/")
        server.logins.append(self.headers.get("Authorization"))
        if faulty and not server.flowing.is_set():
            server.stalled.set()
            server.flowing.wait()
        if faulty and server.trips("outage"):
            return self.reply(503)
        if url.path.startswith("/moved/"):
            return self.reply(302, {"Location": server.moved_to + self.path.removeprefix("/moved")})
        if server.login not in (None, self.headers.get("Authorization", "")):
            return self.reply(401)
        if server.signature not in (None, url.query):
            return self.reply(403)
        if ".." in file.parts or not file.is_file():
            return self.reply(404)
        status = file.stat()
        start, end, headers = 0, status.st_size, {"ETag": f'"{status.st_mtime_ns}"'} if server.etags else {}
        if asked := server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, end = int(asked[1]), min(int(asked[2]) + 1, end)
            if start >= end:
                return self.reply(416, {"Content-Range": f"bytes */{status.st_size}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
        server.sent.append((url.path, start, end))
        self.reply(206 if asked else 200, headers, end - start)
        if faulty and end - start > 1 and server.trips("cut"):
            end, self.close_connection = (start + end) // 2, True
        with file.open("rb") as source:
            while faulty and server.trickle and end - start > 1:
                server.stalled.set()
                start += self.connection.sendfile(source, start, 1)
                time.sleep(0.05)
            return end > start and self.connection.sendfile(source, start, end - start)

    def reply(self, status, headers=(), length=0):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def http_server(folder):
    with FileServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.trickle = False
            server.release()
            server.shutdown()


class S3Server:
    """`uri` is an empty bucket. Give `env` to whatever uses it: it also shuts off every default endpoint and file."""

    bucket = "models"
    uri = f"s3://{bucket}"

    def __init__(self, port, process, key_id, secret):
        import botocore.config
        import botocore.session

        self.endpoint, self.process = f"http://127.0.0.1:{port}", process
        self.env = {
            "S3_ENDPOINT_URL": self.endpoint,
            "S3_ACCESS_KEY_ID": key_id,
            "S3_SECRET_ACCESS_KEY": secret,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=key_id,
            aws_secret_access_key=secret,
            config=botocore.config.Config(
                retries={"total_max_attempts": 1}, request_checksum_calculation="when_required", defaults_mode="legacy"
            ),
        )

    def upload(self, folder, prefix):
        """Copies a folder's files, and returns their URI."""
        for file in Path(folder).iterdir():
            self.client.put_object(Bucket=self.bucket, Key=f"{prefix}/{file.name}", Body=file.read_bytes())
        return f"{self.uri}/{prefix}"

    def keys(self, prefix):
        listing = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"{prefix}/")
        return sorted(entry["Key"] for entry in listing.get("Contents", ()))


@contextlib.contextmanager
def s3_server():
    """SeaweedFS, which checks signatures."""
    from botocore.exceptions import BotoCoreError, ClientError

    weed = shutil.which("weed") or from_conda_forge("weed", "seaweedfs>=4.18")
    key_id, secret = "tests", secrets.token_hex(20)
    with tempfile.TemporaryDirectory(prefix="weed-") as name, (log := Path(name, "log")).open("w") as output:
        identity = {"name": key_id, "credentials": [{"accessKey": key_id, "secretKey": secret}]}
        actions = ["Admin", "Read", "Write", "List"]
        Path(name, "s3.json").write_text(json.dumps({"identities": [identity | {"actions": actions}]}))
        services = [f"{each}.port{kind}" for each in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = _free_ports(len(services))
        command = [weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.peers=none", "-volume.max=64"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0", f"-dir={name}", "-s3.config=s3.json"]
        command += [f"-filer.localSocket={name}/filer.sock", f"-s3.localSocket={name}/s3.sock"]
        command += [f"-{service}={port}" for service, port in zip(services, ports, strict=True)]
        environment = {"HOME": name, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # it makes 7 volumes unless told
        process = subprocess.Popen(command, cwd=name, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            server, deadline = S3Server(ports[0], process, key_id, secret), time.monotonic() + START_SECONDS
            while True:
                with contextlib.suppress(BotoCoreError, ClientError):
                    if not server.client.list_buckets().get("Buckets"):
                        server.client.create_bucket(Bucket=server.bucket)
                    server.client.put_object(Bucket=server.bucket, Key="ready", Body=bytes(4096))
                    server.client.delete_object(Bucket=server.bucket, Key="ready")
                    break
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()
            for port in ports:  # it makes these for its own calls, whatever it is told
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink(missing_ok=True)


@functools.cache
def shared_s3_server():
    """One for the whole run, since SeaweedFS 4.18 holds writes back for its first 15 s. Use a prefix of your own."""
    cleanup = contextlib.ExitStack()
    atexit.register(cleanup.close)
    return cleanup.enter_context(s3_server())


def _free_ports(count):
    """Below the range that the kernel hands out, so that no other test takes one before the server does."""
    ports = set()
    while len(ports) < count:
        port = 12000 + secrets.randbelow(8000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def use_endpoint(monkeypatch, url, **variables):
    """Points this process's S3 at a stand-in, and at nothing else."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
        monkeypatch.delenv(name)
    files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in (files | {"S3_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"} | variables).items():
        monkeypatch.setenv(name, value)


def use_s3(monkeypatch):
    """Points this process at the shared server, and at nothing else."""
    server = shared_s3_server()
    use_endpoint(monkeypatch, server.endpoint, **server.env)
    return server
