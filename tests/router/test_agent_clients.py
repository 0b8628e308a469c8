"""The clients that agents are built on, given only a base URL and a key, and a model that recites its replies."""

import asyncio
import json
import subprocess

import pydantic
import pytest

import namespaces
import programs
from reciting import CITY, MODEL, REPORT, post
from rig import OPTIONS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


class Report(pydantic.BaseModel):
    city: str
    degrees: int


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"{city} has 17 degrees"


async def with_openai(rig):
    tool = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}
    asked = {"model": MODEL, "tools": [tool], "text_format": Report}
    async with rig.client.responses.stream(input="Weather?", **asked) as events:
        first = await events.get_final_response()
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": get_weather(**call.parsed_arguments)}
    async with rig.client.responses.stream(input=[result], previous_response_id=first.id, **asked) as events:
        return (await events.get_final_response()).output_parsed


async def with_anthropic(rig):
    from anthropic import beta_async_tool

    @beta_async_tool(name="get_weather")
    async def tool(city: str) -> str:
        return get_weather(city)

    asked = {"model": MODEL, "max_tokens": 1024, "messages": [{"role": "user", "content": "Weather?"}]}
    runner = rig.anthropic.beta.messages.tool_runner(**asked, tools=[tool], output_format=Report, stream=True)
    return [await events.get_final_message() async for events in runner][-1].parsed_output


async def with_openai_agents(rig):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent("forecaster", model=MODEL, tools=[agents.function_tool(get_weather)], output_type=Report)
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=rig.client))
    result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
    assert "tool_output" in [getattr(event, "name", None) async for event in result.stream_events()]
    return result.final_output


async def with_pydantic_ai(rig, model=None):
    from pydantic_ai import Agent, Tool

    def celsius(city: str) -> str:
        return f"{city} has 17 Celsius"

    agent = Agent(model or f"openai:{MODEL}", tools=[Tool(celsius, name="get_weather")], output_type=Report)
    async with agent, agent.run_stream("Weather?") as result:
        return await result.get_output()


async def with_pydantic_ai_over_messages(rig):
    return await with_pydantic_ai(rig, f"anthropic:{MODEL}")


@pytest.mark.parametrize(
    "client", [with_openai, with_anthropic, with_openai_agents, with_pydantic_ai, with_pydantic_ai_over_messages]
)
def test_a_client_finishes_a_streamed_tool_loop_with_a_typed_output(recite, client, monkeypatch):
    async def scenario(rig):
        for maker, url in ("OPENAI", f"{rig.url}/v1"), ("ANTHROPIC", rig.url):
            monkeypatch.setenv(f"{maker}_BASE_URL", url)
            monkeypatch.setenv(f"{maker}_API_KEY", OPTIONS.api_key)
        assert await client(rig) == Report(**REPORT)
        first, second = rig.prompts()
        assert second.startswith(first + "<think>\nI need a tool.")
        assert "Oslo has 17" in second

    recite(scenario)


def test_one_conversation_is_the_same_request_through_all_three_apis(recite):
    system, question, thought, arguments = "Be brief.", "Weather?", "I need a tool.", {"city": "Oslo"}
    function = {"name": "get_weather", "description": "Looks outside."}
    called = {"name": "get_weather", "arguments": json.dumps(arguments)}
    bodies = {
        "/v1/chat/completions": {
            "messages": [
                {"role": "system", "content": system},
                {"role": "user", "content": question},
                {
                    "role": "assistant",
                    "content": "Wait.",
                    "reasoning": thought,
                    "tool_calls": [{"id": "c", "function": called}],
                },
                {"role": "tool", "tool_call_id": "c", "content": "17 degrees"},
            ],
            "tools": [{"type": "function", "function": function | {"parameters": CITY, "strict": True}}],
            "max_tokens": 50,
        },
        "/v1/responses": {
            "instructions": system,
            "input": [
                {"role": "user", "content": question},
                {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]},
                {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
                {"type": "function_call", "call_id": "c", **called},
                {"type": "function_call_output", "call_id": "c", "output": "17 degrees"},
            ],
            "tools": [function | {"type": "function", "parameters": CITY, "strict": True}],
            "max_output_tokens": 50,
        },
        "/v1/messages": {
            "system": system,
            "messages": [
                {"role": "user", "content": question},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": thought, "signature": ""},
                        {"type": "text", "text": "Wait."},
                        {"type": "tool_use", "id": "c", "name": "get_weather", "input": arguments},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "17 degrees"}]},
            ],
            "tools": [function | {"input_schema": CITY, "strict": True}],
            "max_tokens": 50,
        },
    }

    async def scenario(rig):
        for path, body in bodies.items():
            assert (await post(rig, path, **body, seed=7, temperature=0.5, top_p=0.9, top_k=5))[0] == 200
        chat, responses, messages = [(submit.prompt, submit.sampling) for submit in rig.submits]
        assert chat == responses == messages

    recite(scenario)


def asking(path, question, schemas, choice, **fields):
    """A body for one of the three APIs. `choice` is auto, required, none or a name, and the first tool is strict."""
    tools = [{"name": name, "strict": not i} for i, name in enumerate(schemas)]
    body, named = {"messages": [{"role": "user", "content": question}], "max_tokens": 40}, choice in schemas
    if path == MESSAGES:
        tools = [tool | {"input_schema": schemas[tool["name"]]} for tool in tools]
        choice = {"type": "tool", "name": choice} if named else {"type": choice.replace("required", "any")}
        return body | {"tools": tools, "tool_choice": choice} | fields
    tools = [tool | {"parameters": schemas[tool["name"]]} for tool in tools]
    body = body if path == CHAT else {"input": question, "max_output_tokens": 40}

    def typed(function):
        return {"type": "function"} | ({"function": function} if path == CHAT else function)

    return (
        body | {"tools": list(map(typed, tools)), "tool_choice": typed({"name": choice}) if named else choice} | fields
    )


def test_a_tool_choice_of_none_keeps_the_prompt_and_bans_the_opening_mark(recite):
    async def scenario(rig):
        for path in RESPONSES, MESSAGES:
            for choice in "auto", "none":
                _, reply, _ = await post(rig, path, **asking(path, "Weather?", {"get_weather": CITY}, choice, seed=0))
                kinds = {each["type"] for each in reply.get("output") or reply["content"]}
                assert bool(kinds & {"function_call", "tool_use"}) == (choice == "auto")
                assert "tool_call>" not in json.dumps(reply)
            free, banned = rig.submits[-2:]
            assert free.prompt == banned.prompt
            assert banned.sampling.bad_words and not free.sampling.bad_words

    recite(scenario)


def test_every_api_takes_a_loose_tool_beside_a_strict_one_and_minus_one_as_no_seed(recite):
    tags = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}

    async def scenario(rig):
        for path in CHAT, RESPONSES, MESSAGES:
            for choice in "auto", "none", "required", "tag":
                body = asking(path, "Hi", {"get_weather": CITY, "tag": tags}, choice, seed=-1)
                status, reply, ignored = await post(rig, path, **body)
                assert status == 200, reply
                assert ("uniqueItems" in ignored) == (choice in ("required", "tag"))
            status, reply, _ = await post(rig, path, **asking(path, "Hi", {"tag": tags, "get_weather": CITY}, "auto"))
            assert status == 400 and "uniqueItems" in reply["error"]["message"]
        assert len({submit.sampling.seed for submit in rig.submits}) == len(rig.submits)

    recite(scenario)


# Codex offers its custom patch tool and its tool search only to the models whose names it knows.
@pytest.mark.parametrize(("name", "cue"), [(MODEL, "By shell:"), ("gpt-5.5", "By patch:")])
def test_codex_runs_a_command_and_edits_a_file(recite, tmp_path, name, cue):
    if not namespaces.AVAILABLE:
        programs.lacking("needs root and iproute2")
    codex, home, work = programs.codex(), tmp_path / "home", tmp_path / "work"
    for folder in home, work:
        folder.mkdir()
    (note := work / "note.txt").write_text(f'{cue}\nTeh "café" 🐈\n')

    async def scenario(rig):
        provider = f'{{name="s", base_url="{rig.url}/v1", env_key="KEY", supports_websockets=true}}'
        command = [codex, "exec", "--json", "--skip-git-repo-check", "--sandbox=danger-full-access", f"--model={name}"]
        command += ["-c", "model_provider=s", "-c", f"model_providers.s={provider}", "Mend the note."]
        env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "KEY": OPTIONS.api_key}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 100}
        done = await asyncio.to_thread(subprocess.run, command, env=env, cwd=work, **options)
        assert done.returncode == 0, done
        *_, answer, ending = map(json.loads, done.stdout.splitlines())
        assert answer["item"]["text"] == "It is mended."
        first, second, _ = rig.submits
        assert second.prompt[: len(first.prompt)] == first.prompt
        assert ending["usage"]["cached_input_tokens"] >= len(first.prompt) + len(second.prompt) - 32
        assert rig.router._frontend.meters.unnamed.requests["/v1/responses", 426] == 1

    with namespaces.loopback_only():
        recite(scenario, served_model_name=(name,))
    assert note.read_text() == f'{cue}\nThe "café" 🐈\n'
