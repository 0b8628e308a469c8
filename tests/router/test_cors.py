import asyncio

import pytest

from rig import OPTIONS, answer
from shardline_core.errors import SetupError
from shardline_router.protocols.cors import parse_origins

APP = "https://app.example"
ALLOW = "Access-Control-Allow-Origin"


async def preflight(rig, origin, path="/v1/completions"):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    async with rig.http.options(path, headers={"Origin": origin} | asks) as response:
        return response


def test_it_is_off_unless_origins_are_given(run):
    async def scenario(rig):
        async with rig.http.get("/live", headers={"Origin": APP}) as response:
            for each in response, await preflight(rig, APP):
                assert not [name for name in each.headers if name.startswith("Access-Control")]

    run(scenario)


@pytest.mark.parametrize("allowed", [APP, "*"])
def test_an_allowed_origin_can_read_streams_and_errors_but_not_admin_routes(run, allowed):
    async def scenario(rig):
        response = await preflight(rig, APP)
        assert (response.status, response.headers[ALLOW]) == (204, allowed)
        assert response.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
        async with rig.http.get("/v1/models", headers={"Origin": APP}) as response:
            assert (response.status, response.headers[ALLOW], response.headers["Vary"]) == (401, allowed, "Origin")
        headers = {"Origin": APP, "Authorization": f"Bearer {OPTIONS.api_key}"}
        body = {"prompt": "Hello", "stream": True}
        pending = asyncio.ensure_future(rig.http.post("/v1/completions", json=body, headers=headers))
        await answer(rig, 260)
        async with await pending as response:
            assert (response.content_type, response.headers[ALLOW]) == ("text/event-stream", allowed)
            assert "X-Shardline-Replica" in response.headers["Access-Control-Expose-Headers"]
        assert ALLOW not in (await preflight(rig, APP, "/admin/sleep")).headers
        assert (ALLOW in (await preflight(rig, APP + ".evil.example")).headers) == (allowed == "*")

    run(scenario, allowed_origins=f'["{allowed.upper()}"]')


def test_origins_are_read_as_browsers_write_them():
    assert parse_origins(None) == parse_origins("") == parse_origins("[]") == ()
    assert parse_origins("HTTPS://App.example:443/, http://[::1]:3000") == (APP, "http://[::1]:3000")
    assert parse_origins(f'["{APP}","*"]') == (APP, "*")
    for wrong in "app.example", f"{APP}/chat", "https://*.example":
        with pytest.raises(SetupError, match="not an origin"):
            parse_origins(wrong)
