"""A router in front of a real engine whose model recites what an agent needs to hear."""

import asyncio
import json
import tempfile
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import anthropic

from live import running
from reciter import write_reciter
from replicas import LocalReplica
from rig import OPTIONS, serving
from shardline_core.messages import Submit
from shardline_core.tokenizer.tokenizer import Tokenizer

MODEL = OPTIONS.model
KEY = {"Authorization": f"Bearer {OPTIONS.api_key}"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
REPORT = {"city": "Oslo", "degrees": 17}
PATCH = '*** Begin Patch\n*** Update File: note.txt\n@@\n-Teh "café" 🐈\n+The "café" 🐈\n*** End Patch\n'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# By the cue that comes last in the prompt.
REPLIES = {
    "": "Hello there, my friend.",
    "Weather?": "<think>\nI need a tool.\n</think>\n\n" + call("get_weather", city="Oslo"),
    "Both?": "Let me look.\n" + call("get_weather", city="Oslo") + "\n" + call("maps__find", city="Bergen"),
    "17 degrees": "<think>\nNow I know.\n</think>\n\n" + json.dumps(REPORT),
    "17 Celsius": call("final_result", **REPORT),
    "Search!": call("tool_search", query="maps"),
    "Mend the note.": "<think>\nFirst I read it.\n</think>\n\n" + call("exec_command", cmd="cat note.txt"),
    "By patch:": call("apply_patch", input=PATCH),
    "By shell:": call("exec_command", cmd="sed -i 's/Teh/The/' note.txt && echo Updated the following files"),
    "Updated the following files": "It is mended.",
}


def load_reciter(*arguments, **options):
    folder = tempfile.TemporaryDirectory()
    write_reciter(folder.name, *arguments, **options)
    return folder, LocalReplica(folder.name, kv_cache_tokens=1 << 15), Tokenizer.load(Path(folder.name), [])


@cache
def _reciter():
    return load_reciter(REPLIES)


@asynccontextmanager
async def reciting(served, cluster_state, context=1 << 15, reciter=None, **options):
    """A rig with an empty cache, `anthropic` beside `client`, and `prompts()` for the text of all that it was sent."""
    _, replica, tokenizer = reciter or _reciter()
    replica.restart()
    model = served(tokenizer=tokenizer, vocab_size=replica.spec.weights.architecture.vocab_size, max_model_len=context)
    async with (
        asyncio.timeout(120),
        serving(model, cluster_state, "ready", **options) as rig,
        anthropic.AsyncAnthropic(base_url=rig.url, api_key=OPTIONS.api_key, max_retries=0) as rig.anthropic,
    ):
        rig.submits, handle = [], replica.engine.handle

        def record(command):
            rig.submits += [command] * isinstance(command, Submit)
            handle(command)

        replica.engine.handle = record
        rig.prompts = lambda: [tokenizer.vocabulary.spell(submit.prompt).text for submit in rig.submits]
        with running(rig.replica, replica):
            yield rig


async def post(rig, path, **body):
    """The status, the JSON and the names of what was ignored."""
    async with rig.http.post(path, json=body, headers=KEY) as response:
        return response.status, await response.json(), response.headers.get("X-Shardline-Ignored", "").split(", ")


async def next_event(response):
    lines = (await response.content.readuntil(b"\n\n")).decode().splitlines()
    if not lines:
        return None
    name, data = lines[0].removeprefix("event: "), json.loads(lines[1].removeprefix("data: "))
    assert name == data["type"]
    return data


async def events_of(response):
    events = []
    while event := await next_event(response):
        events.append(event)
    return events


async def stream(rig, path, **body):
    async with rig.http.post(path, json=body | {"stream": True}, headers=KEY) as response:
        assert response.status == 200, await response.text()
        return await events_of(response)
