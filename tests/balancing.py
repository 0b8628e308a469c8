"""Reaches a chosen one of the routers that share a port."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import httpx
import openai

from serving import wait_until

ONE_CONNECTION = httpx.Limits(max_connections=1, keepalive_expiry=None)


class OneRouter:
    """A server as it is seen over one connection, which the kernel has given to that router."""

    def __init__(self, server, number, url=None, api_key=None):
        self.model, self.number, self.url = server.model, number, url or server.url
        self._admin = {"Authorization": f"Bearer {server.admin_key}"}

        def connect():
            self.http = httpx.Client(base_url=self.url, limits=ONE_CONNECTION, timeout=120)
            if not (found := self.http.get("/live").headers["X-Shardline-Router"] == str(number)):
                self.http.close()
            return found

        wait_until(connect)
        key = api_key or server.api_key or "none"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def admin(self, path, method="GET", **options):
        reply = self.http.request(method, f"/admin/{path}", headers=self._admin, **options).raise_for_status()
        assert reply.headers["X-Shardline-Router"] == str(self.number)
        return reply.json()

    def status(self):
        return self.admin("status")

    def metrics(self):
        text = self.http.get("/metrics", headers={"Authorization": f"Bearer {self.client.api_key}"}).text
        rows = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
        return {name: float(value) for name, _, value in rows}


@contextmanager
def only_router(url, number):
    """The URL of a load balancer that gives every connection to that router."""

    def connect():
        connection = HTTPConnection(urlsplit(url).netloc, timeout=1)  # another router may be stopped
        with suppress(OSError, HTTPException):
            connection.request("GET", "/live")
            (reply := connection.getresponse()).read()
            if reply.headers["X-Shardline-Router"] == str(number):
                connection.sock.settimeout(None)
                return connection.sock
        connection.close()
        return None

    def relay(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def handle(client, *_):
        with wait_until(connect) as router:
            threading.Thread(target=relay, args=[client, router], daemon=True).start()
            relay(router, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as balancer:
        balancer.daemon_threads = True
        balancer.socket.listen(128)
        threading.Thread(target=balancer.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{balancer.server_address[1]}"
        finally:
            balancer.shutdown()
