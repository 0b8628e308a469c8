"""Reads and writes the objects under one prefix of an S3 bucket, through botocore.

obstore is not used, because it fails on a bucket in another region than the configured one, and its timeout ends an
upload that is slow but still moving. s3fs does not return a ranged read's ETag, which shows that a file has changed.
"""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import botocore.loaders
import botocore.session
import botocore.utils
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from shardline_core.errors import SetupError, first_line
from shardline_core.storage.access import S3Access
from shardline_core.storage.disk import writing
from shardline_core.storage.location import Location
from shardline_core.storage.pool import Pool
from shardline_core.storage.store import (
    TRANSIENT_STATUSES,
    Listed,
    MissingError,
    Result,
    Stat,
    TransientError,
    WritableStore,
    network_reason,
)

PART_BYTES = 16 << 20
MAX_NAMES = 100_000
TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
CREDENTIALS_HINT = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or S3_ACCESS_KEY_ID and S3_SECRET_ACCESS_KEY."


class S3Store(WritableStore):
    def __init__(self, location: Location, stop: threading.Event) -> None:
        super().__init__(location, stop)
        assert location.s3
        self._bucket, _, prefix = location.base.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        try:
            self._client = _connect(location, location.s3)
        except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
            raise SetupError(f"The S3 settings for {self.describe()} are not valid: {first_line(error)}") from None

    def close(self) -> None:
        self._client.close()

    def stat(self, name: str) -> Stat:
        def attempt() -> Stat:
            # A GET, because a HEAD's reply has no body to say why it failed.
            try:
                reply = self._client.get_object(**self._object(name), Range="bytes=0-0")
            except exceptions.ClientError as error:
                if _status(error) != 416:
                    raise
                return Stat(0, "", True)
            reply["Body"].read()
            return Stat(int(reply.get("ContentRange", "/0").rpartition("/")[2]), reply.get("ETag", ""), True)

        return self._call(name, "read", attempt)

    def names(self) -> list[str]:
        def attempt() -> list[str]:
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix, Delimiter="/", PaginationConfig={"MaxItems": MAX_NAMES}
            )
            keys = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
            return sorted(name for key in keys if key and (name := key.removeprefix(self._prefix)))

        return self._call("", "listed", attempt)

    def _read_start(self, name: str, most: int) -> bytes:
        def attempt() -> bytes:
            reply = self._client.get_object(**self._object(name))
            data = bytearray(min(reply["ContentLength"], most))
            with reply["Body"] as body, self._stoppable(body):
                self._fill(body, memoryview(data))
            return bytes(data)

        return self._call(name, "read", attempt)

    def _read_into(self, name: str, offset: int, buffer: memoryview, tag: str) -> None:
        end = offset + len(buffer)

        def attempt() -> None:
            reply = self._client.get_object(**self._object(name), Range=f"bytes={offset}-{end - 1}")
            with reply["Body"] as body, self._stoppable(body):
                self._check_tag(name, tag, reply.get("ETag", ""))
                if reply["ContentLength"] != len(buffer):
                    raise self._too_short(name, end)
                self._fill(body, buffer)

        self._call(name, "read", attempt)

    def make_folder(self) -> bool:
        return False

    def remove_folder(self) -> None:
        """Does nothing, since a prefix disappears with its last object."""

    def write(self, name: str, data: bytes, draft: str | None = None) -> None:
        self._call(name, "written", lambda: self._client.put_object(**self._object(name), Body=data))

    @contextlib.contextmanager
    def create(self, name: str, pool: Pool) -> Iterator[Path]:
        copy = f"The copy of {self.describe(name)} in {tempfile.gettempdir()}"
        with writing(copy, "Make room, or set TMPDIR"), tempfile.TemporaryFile() as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")  # it has no name, so a killed rank leaves nothing behind
            self._upload(name, file.fileno(), pool)

    def delete(self, name: str) -> None:
        self._call(name, "deleted", lambda: self._client.delete_object(**self._object(name)))

    def make_private_folder(self) -> bool:
        """Does nothing, since the bucket's policy decides who may read it."""
        return False

    def put(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        self.write(name, b"".join(parts))

    def touch(self, name: str, now_ns: int) -> None:
        """Copies the object onto itself within S3, which is the only way to change its time."""
        where, replaced = self._object(name), {"MetadataDirective": "REPLACE"}
        with contextlib.suppress(MissingError):
            self._call(name, "read", lambda: self._client.copy_object(**where, CopySource=where, **replaced))

    def listing(self) -> dict[str, Listed]:
        def attempt() -> dict[str, Listed]:
            paginator = self._client.get_paginator("list_objects_v2")
            return {
                each["Key"].removeprefix(self._prefix): Listed(
                    each["Size"], int(each["LastModified"].timestamp() * 1e9)
                )
                for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
                for each in page.get("Contents", ())
            }

        return self._call("", "listed", attempt)

    def _upload(self, name: str, descriptor: int, pool: Pool) -> None:
        size, client = os.fstat(descriptor).st_size, self._client
        if size <= PART_BYTES:
            data = os.pread(descriptor, size, 0)
            pool.run(lambda: self.write(name, data))
            return

        def call(method: Callable[..., Any], **arguments: object) -> Any:
            return self._call(name, "written", lambda: method(**self._object(name), **arguments))

        def send(offset: int) -> dict[str, object]:
            number, body = offset // PART_BYTES + 1, os.pread(descriptor, PART_BYTES, offset)
            reply = call(client.upload_part, UploadId=upload, PartNumber=number, Body=body)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        def abort() -> None:
            with contextlib.suppress(exceptions.BotoCoreError, exceptions.ClientError):
                client.abort_multipart_upload(**self._object(name), UploadId=upload)

        upload = pool.run(lambda: call(client.create_multipart_upload))["UploadId"]
        try:
            parts = list(pool.map(send, range(0, size, PART_BYTES)))
            pool.run(lambda: call(client.complete_multipart_upload, UploadId=upload, MultipartUpload={"Parts": parts}))
        except BaseException:
            pool.stop.set()
            (aborting := threading.Thread(target=abort, daemon=True)).start()
            aborting.join(1)  # a store that has gone silent must not hold up a cancellation
            raise

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _call(self, name: str, verb: str, request: Callable[[], Result]) -> Result:
        what = self.describe(name)

        def attempt() -> Result:
            try:
                return request()
            except exceptions.ClientError as error:
                code, status = str(error.response.get("Error", {}).get("Code"))[:80], _status(error)
                if status in TRANSIENT_STATUSES or code == "RequestTimeout":
                    raise TransientError(f"S3 answered {code} (HTTP {status})") from None
                if code == "NoSuchBucket":
                    raise SetupError(f"{what} cannot be {verb}: the bucket {self._bucket} does not exist.") from None
                if status == 404 and verb == "read":
                    raise MissingError(f"{what} is missing.") from None
                if status == 416:
                    raise SetupError(f"{what} is truncated. Copy it again.") from None
                kind = MissingError if code == "AccessDenied" else SetupError
                hint = f" {CREDENTIALS_HINT}" if status in (401, 403) else ""
                raise kind(f"{what} cannot be {verb}: S3 answered {code} (HTTP {status}).{hint}") from None
            except TRANSIENT_ERRORS as error:
                raise TransientError(f"{network_reason(error)} ({self._client.meta.endpoint_url})") from None
            except exceptions.BotoCoreError as error:
                raise SetupError(f"{what} cannot be {verb}: {first_line(error)}") from None

        return self._retry(name, verb, attempt)


@functools.cache
def _api_descriptions() -> Any:
    """Returns a shared loader of botocore's API descriptions. Parsing them is most of a client's cost."""
    return botocore.loaders.create_loader()


def _connect(location: Location, access: S3Access) -> Any:
    # The server has chosen the profile or its keys, so this node's AWS_PROFILE does not count.
    session = botocore.session.Session({"profile": (None, None, None, None)}, profile=access.profile)
    session.register_component("data_loader", _api_descriptions())
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    session.set_config_variable("config_file", access.config_file)
    session.set_config_variable("credentials_file", access.credentials_file)
    if static := access.current_credentials():
        session.set_credentials(static.key_id, static.secret, static.token)
    elif not access.instance_metadata:
        session.get_component("credential_provider").remove("iam-role")
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,  # a public bucket needs none
        connect_timeout=location.retry.timeout,
        read_timeout=location.retry.timeout,
        retries={"total_max_attempts": 1},  # ours also cover a body that is cut, and can be cancelled
        max_pool_connections=location.readers + 1,
        request_checksum_calculation="when_required",  # many stores other than Amazon's refuse the newer ones
        response_checksum_validation="when_required",
    )
    bundle = access.ca_bundle if access.ca_bundle and Path(access.ca_bundle).exists() else None
    return session.create_client("s3", access.region, verify=bundle, endpoint_url=access.endpoint, config=config)


def _parse_time(text: str) -> datetime:
    """Parses a time in a reply. botocore's own parser takes most of the time of a listing."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        parsed: datetime = botocore.utils.parse_timestamp(text)
        return parsed


def _status(error: exceptions.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
