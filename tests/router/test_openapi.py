"""/openapi.json, and schemathesis run against it.

To fuzz a live server: `schemathesis run URL/openapi.json --checks not_a_server_error --exclude-tag admin`. With the
admin key, it would scale the server, write saves anywhere and put it to sleep.
"""

import asyncio
import re
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from rig import DONE, OPTIONS
from shardline_core.messages import Logprobs, Output, Submit
from shardline_router.protocols.anthropic.schema import MessagesBody
from shardline_router.protocols.kserve.translation import Inputs
from shardline_router.protocols.openai import schema
from shardline_router.protocols.responses.schema import ResponsesBody

OPENAI_SHAPES = [each for each in vars(schema).values() if isinstance(each, type) and issubclass(each, schema.Shape)]
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
SETTINGS = settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


async def description(rig):
    async with rig.http.get("/openapi.json") as response:
        assert response.status == 200
        return await response.json()


def test_every_route_is_described_with_the_key_that_it_needs(run):
    async def scenario(rig):
        document = await description(rig)
        schemathesis.openapi.from_dict(document).validate()
        described = {
            (verb.upper(), path): each for path, verbs in document["paths"].items() for verb, each in verbs.items()
        }
        served = {(route.method, route.resource.canonical) for route in rig.router._app.router.routes()}
        assert set(described) == {each for each in served if each[0] != "HEAD" and not each[1].startswith("/dashboard")}
        assert len({each["operationId"] for each in described.values()}) == len(described)
        for (verb, path), operation in described.items():
            async with rig.http.request(verb, re.sub(r"\{\w+\}", "1", path)) as response:
                assert (response.status == 401) == bool(operation["security"]), path
        chat = document["components"]["schemas"]["ChatBody"]
        assert (chat["required"], chat["properties"]["n"]["maximum"]) == (["messages"], 128)

    run(scenario)


async def answer_all(rig):
    while True:
        if isinstance(submit := await rig.replica.commands.get(), Submit):
            sampling, score = submit.sampling, Logprobs(-1.0, [])
            tokens = [260][: sampling.max_tokens]
            output = Output(submit.id, tokens, cached_tokens=0, finish="length")
            output.logprobs = [score] * len(tokens) * (sampling.logprobs is not None)
            output.prompt_logprobs = [score] * (len(submit.prompt) - 1) * sampling.score_prompt
            rig.replica.send(output)


async def succeed_all(rig):
    while await rig.controller.commands.get():
        rig.controller.outcomes.put_nowait(DONE)


def fuzz(url, operation, mode):
    """Gives the statuses."""
    key = OPTIONS.admin_key if operation.path.startswith("/admin") else OPTIONS.api_key
    model = {"name": "ensemble", "version": "1"} if operation.body and "{name}" in operation.path else {}
    statuses = set()

    @SETTINGS
    @given(operation.as_strategy(mode, **{"path_parameters": model} if model else {}))
    def check(case):
        response = case.call(url, headers={"Authorization": f"Bearer {key}"})
        case.validate_response(response, checks=CHECKS)
        statuses.add(response.status_code)

    check()
    return statuses


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error(run, mode):
    async def scenario(rig):
        helpers = [asyncio.create_task(answer_all(rig)), asyncio.create_task(succeed_all(rig))]
        statuses = set()
        for result in schemathesis.openapi.from_dict(await description(rig)).get_all_operations():
            if (operation := result.ok()).body or mode.is_positive:  # any text is a valid path parameter
                statuses |= await asyncio.to_thread(fuzz, rig.url, operation, mode)
        assert statuses >= ({200, 202, 404} if mode.is_positive else {400})
        for helper in helpers:
            helper.cancel()

    run(scenario, max_queue=1024)


@pytest.mark.parametrize(
    ("page", "shapes"),
    [("api.md", OPENAI_SHAPES), ("agent-apis.md", [ResponsesBody, MessagesBody]), ("triton.md", [Inputs])],
)
def test_the_docs_name_every_parameter(page, shapes):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    names = {name for shape in shapes for name in (*shape.__struct_fields__, *shape.ignored)}
    assert {name for name in names if not re.search(rf"[`.]{name}[`.]", text)} == set()
