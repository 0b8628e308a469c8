"""Reaches a chosen one of the routers that share a port."""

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
