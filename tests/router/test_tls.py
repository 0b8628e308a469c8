"""TLS for HTTP and gRPC, with a certificate that the test makes."""

import asyncio
import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
import tritonclient.grpc.aio as triton
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rig import OPTIONS, answer
from shardline import Client
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_router.tls import load_tls


def write_pair(folder, name, password=None):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    unsigned = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate, pem = unsigned.add_extension(loopback, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    return str(folder / f"{name}.crt"), str(folder / f"{name}.key")


def test_http_and_grpc_are_served_over_tls_alone(run, tmp_path, monkeypatch):
    certificate, key = write_pair(tmp_path, "server")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)

    async def scenario(rig):
        url = rig.url.replace("http:", "https:")
        replica = asyncio.create_task(answer(rig, 260))
        chat = Client(url, OPTIONS.api_key).chat([{"role": "user", "content": "Hi"}])
        assert await asyncio.to_thread("".join, chat) == " the" and await replica
        async with aiohttp.ClientSession() as http:
            assert (await http.get(f"{url}/health", ssl=ssl.create_default_context(cafile=certificate))).status == 200
        with pytest.raises(aiohttp.ClientError):
            await rig.http.get("/health")
        async with triton.InferenceServerClient(rig.grpc_address, ssl=True, root_certificates=certificate) as client:
            assert await client.is_server_ready()
        async with triton.InferenceServerClient(rig.grpc_address) as client:
            with pytest.raises(triton.InferenceServerException):
                await client.is_server_ready()

    run(scenario, grpc=True, ssl_certfile=certificate, ssl_keyfile=key)


def test_files_that_cannot_serve_are_refused_with_the_cause(tmp_path):
    (certificate, key), other, locked = (write_pair(tmp_path, *each) for each in (["a"], ["b"], ["c", b"secret"]))
    for files, words in {
        (None, key): "needs --ssl-certfile",
        (certificate, None): "a certificate and a private key",
        (key, certificate): "a certificate and a private key",
        (certificate, other[1]): "do not belong together",
        (certificate, "./none"): "--ssl-keyfile none cannot be read",
        locked: "has a password",
    }.items():
        with pytest.raises(SetupError, match=words):
            load_tls(ServeSettings(ssl_certfile=files[0], ssl_keyfile=files[1]))
