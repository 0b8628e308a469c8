"""Reads the server's certificate and key."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings


class Tls(NamedTuple):
    """Holds them in the forms that HTTP and gRPC take."""

    context: ssl.SSLContext
    key: bytes
    chain: bytes


def load_tls(settings: ServeSettings) -> Tls | None:
    """Returns None if the server speaks plain text, and raises SetupError for files that cannot serve."""
    if not (chain := settings.ssl_certfile):
        if settings.ssl_keyfile:
            raise SetupError("--ssl-keyfile needs --ssl-certfile too.")
        return None
    key = settings.ssl_keyfile or chain

    def refuse_password() -> NoReturn:
        raise SetupError(f"The key in {key} has a password. Give --ssl-keyfile a copy without one.")

    try:
        tls = Tls(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Path(key).read_bytes(), Path(chain).read_bytes())
        tls.context.load_cert_chain(chain, key, refuse_password)
    except ssl.SSLError as error:
        problem = (
            "do not belong together" if "MISMATCH" in str(error) else "must be a certificate and a private key, in PEM"
        )
        raise SetupError(f"--ssl-certfile {chain} and --ssl-keyfile {key} {problem}.") from None
    except OSError as error:
        flag = "--ssl-certfile" if Path(error.filename) == Path(chain) else "--ssl-keyfile"
        raise SetupError(f"{flag} {error.filename} cannot be read: {error.strerror}.") from None
    return tls
