"""Each kind of storage gives the same bytes, survives passing faults, and names lasting ones without a secret."""

import base64
import os
import re
import socket
import threading
import time
import traceback
from concurrent.futures import CancelledError, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_core.storage import s3 as s3_module
from shardline_core.storage.location import Location
from shardline_core.storage.pool import Pool
from shardline_core.storage.store import MissingError
from shardline_core.storage.stores import STOP, open_store, open_writable
from stores import http_server, use_endpoint

DATA = os.urandom(3 << 20)
NAME = "a file+1.bin"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / NAME).write_bytes(DATA)
    (tmp_path / "empty").touch()
    return tmp_path


@pytest.fixture
def web(folder):
    with http_server(folder) as server:
        yield server


@pytest.fixture
def dead_port():
    """Ours, so nothing else can be listening on it."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


def read(store, offset, length, tag=""):
    store.read_into(NAME, offset, memoryview(buffer := bytearray(length)), tag)
    return buffer


@pytest.mark.parametrize("kind", ["disk", "http", "http without ranges", "s3"])
def test_every_store_reads_ranges_and_names_what_is_wrong(kind, folder, web, request):
    web.ranges = kind == "http"
    uri = request.getfixturevalue("s3").upload(folder, "ranges") if kind == "s3" else web.url
    with open_store(Location.parse(str(folder) if kind == "disk" else uri)) as store:
        assert [store.stat(name).size for name in (NAME, "empty")] == [len(DATA), 0]
        for offset, length in [(0, 1), (7, 5000), (2 << 20, 1 << 20), (1, len(DATA) - 1)]:
            assert read(store, offset, length) == DATA[offset : offset + length]
        assert (store.read(NAME, len(DATA)), store.read("empty", 1), store.has("other")) == (DATA, b"", False)
        with pytest.raises(SetupError, match="larger than the 100 bytes"):
            store.read(NAME, 100)
        with pytest.raises(MissingError, match="/other is missing"):
            store.read("other", 100)
        for offset in (len(DATA) - 5, len(DATA) + 5):
            with pytest.raises(SetupError, match=r"1\.bin is truncated"):
                read(store, offset, 10)
        with pytest.raises(SetupError, match="changed while it was being read"), open_store(store.location) as other:
            read(other, 0, 10, tag="an older one")


def test_a_server_without_ranges_sends_a_file_once(web):
    web.ranges = False
    with open_store(Location.parse(web.url)) as store:
        read(store, 2 << 20, 10)
        web.outage = True
        assert read(store, 1 << 20, 99) == DATA[1 << 20 :][:99]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("fault", "reason"), [("outage", "HTTP 503"), ("cut", "connection was cut")])
def test_retries_outlast_a_short_fault_and_give_up_on_a_long_one(web, fault, reason, ranges):
    web.ranges = ranges
    setattr(web, fault, 4)
    with open_store(Location.parse(web.url)) as store:
        assert read(store, 5, 2 << 20) == DATA[5:][: 2 << 20]
    setattr(web, fault, 100)
    with open_store(Location.parse(web.url)) as store, pytest.raises(SetupError, match=f"in 5 attempts: .*{reason}"):
        read(store, 5, 2 << 20)
    assert getattr(web, fault) >= 94


def test_a_silent_server_times_out(web, monkeypatch):
    monkeypatch.setenv("SHARDLINE_STORAGE_TIMEOUT", "0.1")
    monkeypatch.setenv("SHARDLINE_STORAGE_ATTEMPTS", "2")
    web.stall()
    with open_store(Location.parse(web.url)) as store, pytest.raises(SetupError, match=r"2 attempts: .*not answer"):
        read(store, 0, 10)


def test_a_wait_on_a_silent_server_can_be_cancelled(web):
    def tick():
        if web.stalled.is_set():
            raise InterruptedError

    web.stall()
    with (
        pytest.raises(InterruptedError),
        Pool(2, tick) as pool,
        open_store(Location.parse(web.url), pool.stop) as store,
    ):
        pool.run(lambda: read(store, 0, 10))
    assert pool.stop.is_set() and not web.sent


def test_no_more_reads_run_at_once_than_readers_allows(folder, monkeypatch):
    store, together, running = open_store(Location.parse(str(folder), readers=3)), threading.Barrier(3), []

    def watched(*_):
        running.append(None)
        count = len(running)
        together.wait(60)
        running.pop()
        counts.append(count)

    counts = []
    monkeypatch.setattr(store, "_read_into", watched)
    with Pool(8) as pool:
        list(pool.map(lambda offset: read(store, offset, 1), range(24)))
    assert max(counts) == 3


def test_a_signed_url_works_and_its_secrets_are_never_shown(web, dead_port):
    web.signature = "Signature=" + (secret := os.urandom(8).hex())
    signed = Location.parse(f"{web.url.replace('//', f'//me:{secret}@')}/?{web.signature}")
    with open_store(signed) as store:
        assert read(store, 0, 10) == DATA[:10]
    web.signature = "Signature=renewed"
    for location, reason in [(signed, "HTTP 403"), (replace(signed, base=f"http://127.0.0.1:{dead_port}"), "refused")]:
        with open_store(location) as store, pytest.raises(SetupError, match=reason) as raised:
            read(store, 0, 10)
        assert secret not in "".join([*traceback.format_exception(raised.value), repr(location), location.describe()])


def test_a_redirect_is_followed_and_a_login_stays_with_its_own_server(web, folder):
    web.login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    url = web.url.replace("//", "//me:p%40ss@")
    with open_store(Location.parse(f"{url}/moved")) as store, http_server(folder) as other:
        assert read(store, 5, 10) == DATA[5:15]
        web.moved_to, other.login = other.url, ""
        assert read(store, 7, 10) == DATA[7:17]
        assert other.sent == [(f"/{quote(NAME)}", 7, 17)]
    with open_store(Location.parse(web.url)) as store, pytest.raises(SetupError, match="needs a login"):
        read(store, 0, 10)


def test_what_is_no_location_is_refused():
    malformed = ["ftp://127.0.0.1/x", "http://", "http://[", "s3://", "s3://a:b@c/d", "a\0b", "x" * 9000]
    like_a_relative_path = ["s3:/bucket/save", "HTTP:/127.0.0.1/x", "file://host/x", "file://", "file:///a%00b"]
    for uri in malformed + like_a_relative_path:
        with pytest.raises(SetupError, match=r"not supported|must"):
            Location.parse(uri)


def test_a_place_is_the_same_however_it_is_spelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ("a b", "./a b/", "~/a b//", f"file://{tmp_path}/a%20b", f"file://localhost{tmp_path}/a b/"):
        assert Location.parse(path).base == f"{tmp_path}/a b"
    for name in ("a b-%03d.tensors", "a%20b-%03d.tensors", "a%20b-%2503d.tensors?signed#part"):
        assert Location.parse(f"HTTP://127.0.0.1/m/{name}").split()[1] == "a b-%03d.tensors"


def test_a_large_object_goes_up_in_parts_and_a_failed_one_leaves_nothing(s3, monkeypatch):
    monkeypatch.setattr(s3_module, "PART_BYTES", 5 << 20)
    location = Location.parse(f"{s3.uri}/parts/")

    def upload(name, tick=lambda: None):
        with Pool(2, tick) as pool, open_writable(location, pool.stop) as store, store.create(name, pool) as path:
            path.write_bytes(DATA * 4)

    def cancel_once_begun():
        if s3.client.list_multipart_uploads(Bucket=s3.bucket).get("Uploads"):
            ticks.append(None)
        if len(ticks) > 2:
            raise InterruptedError

    ticks = []
    upload("whole")
    with pytest.raises(InterruptedError):
        upload("cancelled", cancel_once_begun)
    with open_writable(location) as store:
        assert store.names() == ["whole"]
        assert store.read("whole", 1 << 30) == DATA * 4


@pytest.mark.parametrize("way", ["AWS variables", "credentials file"])
def test_s3_credentials_are_found_on_the_server_and_travel(s3, folder, monkeypatch, way):
    uri = s3.upload(folder, "credentials")
    key_id, secret = s3.env["S3_ACCESS_KEY_ID"], s3.env["S3_SECRET_ACCESS_KEY"]
    (file := folder / "credentials").write_text(
        f"[default]\naws_access_key_id={key_id}\naws_secret_access_key={secret}"
    )
    with monkeypatch.context() as server:
        for name in ("S3_ENDPOINT_URL", "S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY"):
            server.delenv(name)
        if way == "AWS variables":
            server.setenv("AWS_ACCESS_KEY_ID", key_id)
            server.setenv("AWS_SECRET_ACCESS_KEY", secret)
        else:
            server.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        location = Location.parse(uri)
    file.unlink()
    with open_store(location) as store:
        assert read(store, 0, 10) == DATA[:10]
    assert secret not in repr([location, location.s3, location.s3.credentials])


def test_without_static_credentials_a_rank_uses_its_own(s3, folder, monkeypatch):
    uri = s3.upload(folder, "chain")
    monkeypatch.delenv("S3_ACCESS_KEY_ID")
    with pytest.raises(SetupError, match="Only one of S3_ACCESS_KEY_ID and S3_SECRET_ACCESS_KEY"):
        Location.parse(uri)
    monkeypatch.delenv("S3_SECRET_ACCESS_KEY")
    location = Location.parse(uri)
    with open_store(location) as store, pytest.raises(SetupError, match=r"AccessDenied.*AWS_ACCESS_KEY_ID"):
        read(store, 0, 10)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.env["S3_ACCESS_KEY_ID"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.env["S3_SECRET_ACCESS_KEY"])
    with open_store(location) as store:
        assert read(store, 0, 10) == DATA[:10]


def test_only_amazons_own_endpoints_may_use_the_metadata_service(s3, monkeypatch):
    """Parsing a URI asks no server."""
    assert not Location.parse(s3.uri).s3.instance_metadata
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    amazon = "https://s3.eu-west-1.amazonaws.com"
    for endpoint in (s3.endpoint, f"{amazon}.example", amazon):
        monkeypatch.setenv("S3_ENDPOINT_URL", endpoint)
        assert Location.parse(s3.uri).s3.instance_metadata == (endpoint == amazon)


def test_the_s3_variables_come_before_the_aws_ones_and_are_never_mixed(s3, folder, monkeypatch, dead_port):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "for-another-store")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{dead_port}")
    with open_store(Location.parse(s3.upload(folder, "both families/a+b") + "/")) as store:
        assert (store.names(), read(store, 0, 10)) == ([NAME, "empty"], DATA[:10])


def test_what_is_wrong_with_s3_is_named(s3, monkeypatch, dead_port):
    cases = [
        ("s3://no-such-bucket", {}, "the bucket no-such-bucket does not exist"),
        (s3.uri, {"S3_SECRET_ACCESS_KEY": "mistyped"}, "SignatureDoesNotMatch"),
        (s3.uri, {"S3_ENDPOINT_URL": f"http://127.0.0.1:{dead_port}"}, "in 5 attempts: Connection refused"),
    ]
    for uri, variables, reason in cases:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with open_store(Location.parse(uri)) as store, pytest.raises(SetupError, match=reason):
            read(store, 0, 10)


class DistantBucket(BaseHTTPRequestHandler):
    """A bucket in eu-west-1, which redirects other regions' requests as Amazon does, and takes uploads slowly."""

    def do_GET(self):
        here = "/eu-west-1/" in self.headers["Authorization"]
        self.reply(*(200, b"content") if here else (301, b"<Error><Code>PermanentRedirect</Code></Error>"))

    def do_PUT(self):
        for _ in range(int(self.headers["Content-Length"]) >> 20):
            self.server.received += len(self.rfile.read(1 << 20))
            time.sleep(0.04)
        self.reply(200, b"")

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("x-amz-bucket-region", "eu-west-1")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_bucket_in_another_region_is_found_and_a_slow_upload_is_not_silence(s3, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), DistantBucket) as server:
        server.received = 0
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("SHARDLINE_STORAGE_TIMEOUT", "2")
        try:
            with open_writable(Location.parse(s3.uri)) as store:
                assert store.read(NAME, 100) == b"content"
                store.write(NAME, bytes(64 << 20))
        finally:
            server.shutdown()
    assert server.received == 64 << 20


@pytest.mark.parametrize("way", ["whole", "range", "no ranges", "s3"])
def test_a_read_that_trickles_ends_when_it_is_stopped(folder, way, monkeypatch):
    def read():
        STOP.set(stop)
        with open_store(Location.parse("s3://bucket" if way == "s3" else web.url)) as store:
            return store.read("slow", len(DATA)) if way == "whole" else store.read_into("slow", 0, memoryview(buffer))

    (folder / "bucket").mkdir()
    for name in ("slow", "bucket/slow"):
        (folder / name).write_bytes(DATA)
    stop, buffer = threading.Event(), bytearray(len(DATA))
    with ThreadPoolExecutor(1) as threads, http_server(folder) as web:
        web.trickle, web.ranges = True, way != "no ranges"
        use_endpoint(monkeypatch, web.url, S3_ACCESS_KEY_ID="a", S3_SECRET_ACCESS_KEY="b")
        reading = threads.submit(read)
        assert web.stalled.wait(60)
        stop.set()
        assert isinstance(reading.exception(60), CancelledError)


def test_a_profiles_keys_are_read_again_when_they_rotate(tmp_path, monkeypatch):
    def rotate(key_id):
        before = file.stat().st_ctime_ns if file.exists() else 0
        while not file.exists() or file.stat().st_ctime_ns == before:
            file.write_text(f"[work]\naws_access_key_id = {key_id}\naws_secret_access_key = secret\n")

    def read():
        with open_store(location) as store:
            store.stat("file")
        return re.search(r"Credential=(\w+)/", web.logins[-1])[1]

    (tmp_path / "bucket").mkdir(), (tmp_path / "bucket/file").write_text("data")
    file = tmp_path / "credentials"
    with http_server(tmp_path) as web:
        use_endpoint(monkeypatch, web.url, AWS_PROFILE="work", AWS_SHARED_CREDENTIALS_FILE=str(file))
        rotate("first")
        location = Location.parse("s3://bucket")
        assert read() == "first"
        rotate("second")
        assert read() == "second"
        file.unlink()  # as on a node that has no such file
        assert read() == "first"
