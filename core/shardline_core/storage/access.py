"""Defines the retry and S3 settings, which the server sends to the ranks because their environments may differ."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from shardline_core.errors import SetupError, first_line

STATIC_VARIABLES = (
    ("S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY", "S3_SESSION_TOKEN"),
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
AWS_FILES = ("config_file", "credentials_file")
AMAZON_ENDPOINT = re.compile(r"https?://[\w.-]+\.(amazonaws\.com(\.cn)?|api\.aws)(:\d+)?(/.*)?", re.IGNORECASE)


class RetryPolicy(Struct, frozen=True):
    attempts: int = 5  # for each request
    timeout: float = 15.0  # the seconds of silence that end an attempt

    @classmethod
    def from_environment(cls) -> "RetryPolicy":
        default = cls()
        return cls(
            int(_number("SHARDLINE_STORAGE_ATTEMPTS", default.attempts, 1, 100)),
            _number("SHARDLINE_STORAGE_TIMEOUT", default.timeout, 0.1, 3600),
        )


class Credentials(Struct, frozen=True):
    key_id: str
    secret: str
    token: str | None

    def __repr__(self) -> str:
        return "Credentials(...)"


class S3Access(Struct, frozen=True):
    """Holds the S3 endpoint, region and credentials, so that every rank uses the server's."""

    endpoint: str | None
    region: str | None
    credentials: Credentials | None  # None leaves it to the AWS default chain, on the node that asks
    profile: str | None
    config_file: str
    credentials_file: str
    ca_bundle: str | None
    instance_metadata: bool  # whether the default chain may ask the cloud's metadata service
    copied_from: str | None = None  # the profile whose keys `credentials` are
    copied_ns: int = 0  # when its files had last changed

    def __repr__(self) -> str:
        return "S3Access(...)"

    @classmethod
    def from_environment(cls) -> "S3Access":
        """Reads environment variables and the AWS files. It makes no request."""
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        session = Session()
        files = [str(Path(session.get_config_variable(name)).expanduser()) for name in AWS_FILES]
        changed_ns = _last_change(*files)  # before they are read, so that no change is missed
        try:
            profile = session.get_scoped_config()
        except BotoCoreError as error:
            raise SetupError(f"The AWS settings cannot be read: {first_line(error)}") from None
        endpoint = _variable("S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or profile.get(
            "endpoint_url"
        )
        if endpoint and (not endpoint.startswith(("http://", "https://")) or "@" in endpoint or "?" in endpoint):
            raise SetupError("The S3 endpoint (S3_ENDPOINT_URL) must be a plain URL, such as https://HOST:PORT.")
        # Only Amazon accepts an instance role, so the metadata service is never asked for another endpoint.
        at_amazon = not endpoint or AMAZON_ENDPOINT.fullmatch(endpoint) is not None
        static = _static_credentials()
        credentials = static or _profile_credentials(profile)
        return cls(
            endpoint=endpoint,
            region=_variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
            credentials=credentials,
            profile=None if credentials else session.profile,
            config_file=files[0],
            credentials_file=files[1],
            ca_bundle=session.get_config_variable("ca_bundle"),
            instance_metadata=at_amazon and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true",
            copied_from=session.profile or "default" if credentials and not static else None,
            copied_ns=changed_ns,
        )

    def current_credentials(self) -> Credentials | None:
        """Returns the credentials. A profile's keys expire, so they are read again if this node has newer files."""
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        if self.copied_from and _last_change(self.config_file, self.credentials_file) > self.copied_ns:
            session = Session(profile=self.copied_from)
            for name, file in zip(AWS_FILES, (self.config_file, self.credentials_file), strict=True):
                session.set_config_variable(name, file)
            with contextlib.suppress(BotoCoreError):  # this node's files lack the profile, or are half written
                return _profile_credentials(session.get_scoped_config()) or self.credentials
        return self.credentials


def _last_change(*files: str) -> int:
    return max((path.stat().st_ctime_ns for path in map(Path, files) if os.access(path, os.R_OK)), default=0)


def _profile_credentials(profile: Mapping[str, str]) -> Credentials | None:
    if "role_arn" in profile or "aws_secret_access_key" not in profile:
        return None
    key_id, secret = profile.get("aws_access_key_id", ""), profile["aws_secret_access_key"]
    return Credentials(key_id, secret, profile.get("aws_session_token"))


def copy_limit() -> int:
    """Returns the most bytes that a server's copies of local sources may take on a node."""
    return int(_number("SHARDLINE_STORAGE_COPY_GB", 40, 0, 1_000_000) * 1e9)


def _static_credentials() -> Credentials | None:
    for names in STATIC_VARIABLES:
        key_id, secret, token = map(_variable, names)
        if key_id and secret:
            return Credentials(key_id, secret, token)
        if key_id or secret:
            raise SetupError(f"Only one of {names[0]} and {names[1]} is set. Set both.")
    return None


def _variable(*names: str) -> str | None:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), None)


def _number(name: str, default: float, least: float, most: float) -> float:
    text = _variable(name)
    try:
        if least <= (value := float(text or default)) <= most:
            return value
    except ValueError:
        pass
    raise SetupError(f"{name} is {text!r}; it must be a number from {least} to {most}.")
