"""The server's storage settings. They travel with a location, because a rank has its own environment."""

import os
import re
from pathlib import Path

from msgspec import Struct

from shardline_workers.errors import SetupError, first_line

STATIC_VARIABLES = (
    ("S3_ACCESS_KEY_ID", "S3_SECRET_ACCESS_KEY", "S3_SESSION_TOKEN"),
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
AMAZON_ENDPOINT = re.compile(r"https?://[\w.-]+\.(amazonaws\.com(\.cn)?|api\.aws)(:\d+)?(/.*)?", re.IGNORECASE)


class Patience(Struct, frozen=True):
    attempts: int = 5  # for each request
    timeout: float = 15.0  # the seconds of silence that end an attempt

    @classmethod
    def from_environment(cls) -> "Patience":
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
    endpoint: str | None
    region: str | None
    credentials: Credentials | None  # None leaves it to the AWS default chain, on the node that asks
    profile: str | None
    config_file: str
    credentials_file: str
    ca_bundle: str | None
    instance_metadata: bool  # whether the default chain may ask the cloud's metadata service

    def __repr__(self) -> str:
        return "S3Access(...)"

    @classmethod
    def from_environment(cls) -> "S3Access":
        """Reads variables and the AWS files, and asks no server."""
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        session = Session()
        try:
            profile = session.get_scoped_config()
        except BotoCoreError as error:
            raise SetupError(f"The AWS settings cannot be read: {first_line(error)}") from None
        endpoint = _variable("S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or profile.get(
            "endpoint_url"
        )
        if endpoint and (not endpoint.startswith(("http://", "https://")) or "@" in endpoint or "?" in endpoint):
            raise SetupError("The S3 endpoint (S3_ENDPOINT_URL) must be a plain URL, such as https://HOST:PORT.")
        # Only Amazon takes an instance's role, so with any other store the metadata service is left alone.
        at_amazon = not endpoint or AMAZON_ENDPOINT.fullmatch(endpoint) is not None
        credentials = _static_credentials()
        if not credentials and "role_arn" not in profile and "aws_secret_access_key" in profile:
            key_id, secret = profile.get("aws_access_key_id", ""), profile["aws_secret_access_key"]
            credentials = Credentials(key_id, secret, profile.get("aws_session_token"))
        return cls(
            endpoint=endpoint,
            region=_variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
            credentials=credentials,
            profile=None if credentials else session.profile,
            config_file=str(Path(session.get_config_variable("config_file")).expanduser()),
            credentials_file=str(Path(session.get_config_variable("credentials_file")).expanduser()),
            ca_bundle=session.get_config_variable("ca_bundle"),
            instance_metadata=at_amazon and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true",
        )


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
