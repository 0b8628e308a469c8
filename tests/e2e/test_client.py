"""How a newcomer reaches a server: where `Client` finds its keys, and where the dashboard is."""

import pytest

from shardline import Client, ClientError

HELLO = [{"role": "user", "content": "Hello"}]


def test_keys_come_from_the_environment_unless_they_are_given(server, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # so that it finds no generated key
    monkeypatch.setenv("SHARDLINE_API_KEY", "an-api-key")
    monkeypatch.setenv("SHARDLINE_ADMIN_KEY", server.admin_key)
    assert Client(server.url).status()["replicas"]
    assert "".join(Client(server.url).chat(HELLO, max_tokens=2, temperature=0))
    with pytest.raises(ClientError) as refused:
        Client(server.url, admin_key="another").status()
    assert refused.value.status == 401


def test_a_local_servers_generated_key_wins_over_the_environments(server, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", server.env["XDG_STATE_HOME"])
    monkeypatch.setenv("SHARDLINE_ADMIN_KEY", "another-servers")
    assert Client(server.url).status()["replicas"]


def test_the_log_says_where_the_dashboard_is(server):
    assert f"The dashboard is at {server.url}/dashboard" in server.log
