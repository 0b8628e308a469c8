"""Structured output, from the openai client through a router and its compiling process to real engines."""

import asyncio
import json
import re
import subprocess
from itertools import cycle, islice

import jsonschema
import openai
import psutil
import pytest
from msgspec.structs import replace

from benchmarks.schemas import QUESTIONS, Owner
from live import running
from replicas import LocalReplica
from rig import join, open_stream, serving, status
from serving import alive, wait_until
from shardline_core.messages import Lexicon, Output, Paused
from tiny import write_servable_model

MODEL, HELLO = "org/model", [{"role": "user", "content": "Hello"}]
SQL = 'root ::= "SELECT " column ("," column)?\r\n  column ::= "a" | "b"\r\n'


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    model = write_servable_model(tmp_path_factory.mktemp("tiny"), hidden_size=24)
    return [LocalReplica(model, kv_cache_tokens=4096) for _ in range(2)]


@pytest.fixture(scope="module")
def terse(byte_level):
    """A random model would never close a string, a number or an object."""
    return {str(byte_level.encode(text, False)[0]): bias for text, bias in {'"': 12, ",": 3, "}": 5, "]": 5}.items()}


def chat(rig, **fields):
    return rig.client.chat.completions.create(model=MODEL, messages=HELLO, **fields)


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_replies_validate_and_are_the_same_after_preemption_and_failover(served, cluster_state, replicas, terse):
    schemas = [schema for _, schema in islice(cycle(QUESTIONS), 100)]
    first, second = replicas
    preemptions = []

    async def ask_all(rig, count):
        options = {"logit_bias": terse, "max_tokens": 200}
        asked = (chat(rig, response_format=following(schemas[i]), seed=i, **options) for i in range(count))
        return [
            (reply.choices[0].finish_reason, reply.choices[0].message.content) for reply in await asyncio.gather(*asked)
        ]

    def crashes(report):
        preemptions.append(report.load.preemptions)
        return report.load.preemptions > 5 and any(output.tokens for output in report.outputs)

    async def main():
        async with serving(served(), cluster_state, "ready", max_queue=100) as rig:
            with running(rig.replica, first):
                calm = await ask_all(rig, 100)
        first.restart(replace(first.spec, kv_cache_tokens=256))
        async with serving(served(), cluster_state, "ready", max_queue=100) as rig:
            with running(rig.replica, first, until=crashes), running(await join(rig), second):
                assert await ask_all(rig, 42) == calm[:42]
            assert (await status(rig))["failovers"] > 0 and preemptions[-1] > 5
        return calm

    replies = asyncio.run(main())
    finished = [(text, schema) for (finish, text), schema in zip(replies, schemas, strict=True) if finish == "stop"]
    assert len(finished) >= 95 and len(set(replies)) > 80
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's own, as it sends a parsed message back
def test_each_kind_of_structure_is_followed(run, replicas, terse, byte_level):
    async def scenario(rig):
        async def texts(max_tokens=60, **body):
            reply = await rig.client.completions.create(
                model=MODEL, prompt="a", n=3, seed=1, max_tokens=max_tokens, extra_body=body
            )
            return [choice.text for choice in reply.choices if choice.finish_reason == "stop"]

        replicas[0].restart()
        with running(rig.replica, replicas[0]):
            parsed = await rig.client.chat.completions.parse(
                model=MODEL, messages=HELLO, response_format=Owner, logit_bias=terse, seed=0
            )
            assert isinstance(parsed.choices[0].message.parsed, Owner)
            await rig.client.chat.completions.create(
                model=MODEL, messages=[*HELLO, parsed.choices[0].message, *HELLO], max_tokens=1
            )
            for body, pattern in [
                ({"structured_outputs": {"regex": r"\d{3}/[é🙂]\w"}}, r"\d{3}/[é🙂]\w"),
                ({"structured_outputs": {"choice": ['a"b', "🙂\n", "\x7f\\"]}}, 'a"b|🙂\n|\x7f\\\\'),
                ({"structured_outputs": {"grammar": "\ufeff" + SQL}}, "SELECT [ab](,[ab])?"),
                ({"structured_outputs": {"grammar": '?start: "(" start ")" | "x"'}}, r"\(*x\)*"),
                ({"structured_outputs": {"json": '{"enum": [1, "a"]}'}}, '1|"a"'),
                ({"guided_choice": ["yes", "no"], "ignore_eos": True, "min_tokens": 20}, "yes|no"),
                ({"guided_choice": ["yes", "no"], "bad_words": ["no", "n"]}, "yes"),
                ({"guided_regex": "[ab]{3}", "stop_token_ids": byte_level.encode("a", False)}, "[ab]{3}"),
                ({"response_format": {"type": "json_object"}, "logit_bias": terse}, r"(?s)\{.*\}"),
            ]:
                assert [bool(re.fullmatch(pattern, text)) for text in await texts(**body)] == [True] * 3, body

            nines = {str(byte_level.encode("9", False)[0]): 100}
            multiples = await texts(guided_json={"type": "integer", "multipleOf": 7}, logit_bias=nines)
            assert [int(text) % 7 for text in multiples] == [0] * 3

            blanks = {str(byte_level.encode(text, False)[0]): 100 for text in (" ", "\n", "\t", "\n\n")}
            idling = {"type": "array", "items": {"const": 1}, "maxItems": 1, "x-guidance": {"whitespace_pattern": " +"}}
            padded = await texts(guided_json=idling, logit_bias=blanks)
            assert {len(run) for text in padded for run in re.findall(r"\s+", text)} == {4} and len(padded) == 3

    run(scenario, max_queue=8)


def test_a_grammar_that_fails_in_the_middle_of_a_reply_ends_only_its_request(run, replicas):
    crowded = 'start: "a" (' + " | ".join(f'r{i} "{i}"' for i in range(3000)) + ")\n"
    crowded += "\n".join(f'r{i}: "b" r{i} | "c"' for i in range(3000))

    async def scenario(rig):
        replicas[0].restart()
        with running(rig.replica, replicas[0]):
            alone = await chat(rig, seed=1, max_tokens=40)
            for body, words in [
                ({"guided_grammar": crowded}, "could not go on"),
                ({"guided_regex": "ab", "bad_words": ["b", "ab"]}, "no token to choose"),
            ]:
                beside = asyncio.create_task(chat(rig, seed=1, max_tokens=40))
                with pytest.raises(openai.BadRequestError, match=words) as caught:
                    await chat(rig, extra_body=body)
                assert caught.value.code == "constraint_failed"
                assert (await beside).choices == alone.choices

    run(scenario)


def test_a_bad_grammar_is_refused_with_its_cause_and_nothing_is_fetched(run):
    fetched = []
    chain = "start: T0\n" + "\n".join(f'T{i}: "a" T{i + 1}' for i in range(20_000)) + '\nT20000: "a"'

    async def scenario(rig):
        async with await asyncio.start_server(lambda *_: fetched.append(1), "127.0.0.1", 0) as files:
            remote = {"$ref": f"http://127.0.0.1:{files.sockets[0].getsockname()[1]}/a.json"}
            for kind, value, words in [
                ("json", remote, "never fetched"),
                ("json", {"type": "text"}, "Invalid type: text"),
                ("json", {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
                ("json", {"$ref": "#"}, "no text can complete it"),
                ("json", "{", "truncated"),
                ("json", "[1]", "must be a JSON object"),
                ("json", '{"items":' * 5000 + "{}" + "}" * 5000, "nested too deeply"),
                ("regex", "(a", "unclosed group"),
                ("regex", "", "nothing but an empty reply"),
                ("grammar", "root ::= lost", "lost. not found"),
                ("grammar", "start: lost", "unknown name"),
                ("grammar", chain, "nested too deeply"),
                ("regex", "(?=a)", "look-around"),  # by a new process
            ]:
                with pytest.raises(openai.BadRequestError, match=words) as caught:
                    await chat(rig, extra_body={"structured_outputs": {kind: value}})
                assert (caught.value.code, caught.value.param) == ("invalid_grammar", f"structured_outputs.{kind}")
            tools = [{"function": {"name": name, "parameters": each}} for name, each in [("a", {}), ("b", remote)]]
            with pytest.raises(openai.BadRequestError, match="never fetched") as caught:
                await chat(rig, tools=tools, tool_choice="required", max_tokens=1)
            assert caught.value.param == "tools[1].function.parameters"
        assert not fetched and rig.replica.commands.empty()

    run(scenario)


def test_streams_and_other_grammars_go_on_while_one_is_being_compiled(run, monkeypatch):
    async def scenario(rig):
        def start_and_stop(*arguments, **options):
            monkeypatch.undo()
            stopped.set_result(process := psutil.Popen(*arguments, **options))
            process.suspend()
            return process

        stopped = asyncio.Future()
        monkeypatch.setattr(subprocess, "Popen", start_and_stop)
        stream, submit = await open_stream(rig)
        slow = asyncio.create_task(chat(rig, extra_body={"guided_regex": "a+"}))
        compiler = await stopped
        rig.replica.send(Output(submit.id, [260]))
        assert (await anext(stream)).choices[0].text == " the"
        quick = asyncio.create_task(chat(rig, extra_body={"guided_regex": "b+"}))
        assert "/b+/" in (await rig.replica.commands.get()).sampling.grammar
        slow.cancel()
        await asyncio.to_thread(wait_until, lambda: not alive(compiler))
        quick.cancel()

    run(scenario)


def test_a_replica_is_sent_the_tokens_bytes_once_for_each_engine(run):
    async def scenario(rig):
        streams = [await open_stream(rig), await open_stream(rig)]
        first, second = (submit for _, submit in streams)
        assert isinstance(first.lexicon, Lexicon) and second.lexicon == first.lexicon.key
        rig.replica.announce(0)
        assert await rig.replica.commands.get() == Paused()
        rig.replica.announce(1)
        assert (await open_stream(rig))[1].lexicon == first.lexicon

    run(scenario)
