"""Images reach the replica in their places, through every chat API, and a bad one harms only its own request."""

import asyncio
import base64
import os
import shutil
import signal
import threading
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

import pytest
from aiohttp import web
from huggingface_hub import snapshot_download
from msgspec.structs import replace

from photos import SMOLVLM, chat_part, drawing, message_part, response_part, saved, text, user
from rig import OPTIONS, answer, join, serving
from shardline_core.errors import ApiError, SetupError
from shardline_core.messages import Output
from shardline_core.placeholders import FixedRule, GridRule
from shardline_core.tokenizer.conversation import ChatImage
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router import limits
from shardline_router.images import loader
from shardline_router.images.checker import ImageChecker
from shardline_router.images.data_urls import read_data_url
from shardline_router.images.fetcher import ImageFetcher, parse_domains

ROW = 49190  # <image>
FENCE = "<fake_token_around_image>"
RULE = GridRule(token=ROW, marker="<image>", square=32, min_pixels=1024, max_pixels=1 << 16)
RED, GREEN = saved(drawing()), saved(drawing(colour="green"))  # 6 tokens each
SMALL = saved(drawing((64, 32)), "JPEG")  # 2 tokens
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def folder():
    return Path(snapshot_download(SMOLVLM, allow_patterns=["*.json"], ignore_patterns=["*/*"]))


@pytest.fixture(scope="module")
def model(served, folder):
    return served(tokenizer=Tokenizer.load(folder, []), vocab_size=49280, images=RULE)


@pytest.fixture
def see(model, cluster_state, tmp_path):
    """Runs a scenario against a router whose model takes images."""

    async def main(scenario, model, options):
        options = {"state_dir": str(tmp_path)} | options
        async with asyncio.timeout(120), serving(model, cluster_state, "ready", **options) as rig:
            rig.spell = lambda submit: model.tokenizer.vocabulary.spell(submit.prompt).text
            await scenario(rig)

    return lambda scenario, model=model, **options: asyncio.run(main(scenario, model, options))


async def post(rig, path, key=OPTIONS.api_key, **body):
    async with rig.http.post(path, json=body, headers={"Authorization": f"Bearer {key}"}) as response:
        return response.status, await response.json()


async def run(rig, path=CHAT, **body):
    """Returns a request's Submit and its reply."""
    pending, answering = asyncio.create_task(post(rig, path, **body)), asyncio.create_task(answer(rig, 260))
    status, reply = await pending
    assert status == 200, reply
    return await answering, reply


async def refusal(rig, *parts, **body):
    status, reply = await post(rig, CHAT, messages=[user(*parts)], **body)
    assert status == 400 and len(reply["error"]["message"]) < 400
    return reply["error"]["message"]


def files(submit):
    for image in submit.images:
        assert image.hash == sha256(image.data).digest()
        assert set(submit.prompt[image.start : image.end]) == {ROW}
    assert submit.prompt.count(ROW) == sum(image.end - image.start for image in submit.images)
    return [image.data for image in submit.images]


def test_every_api_gives_the_same_prompt_and_counts_its_images(see):
    def turn(part, kind="text"):
        return [user(text("A", kind), part(RED), text("B", kind), text("C", kind), part(SMALL), part(RED))]

    async def scenario(rig):
        submit, reply = await run(rig, messages=turn(chat_part))
        six = "<image>" * 6
        assert rig.spell(submit) == f"<|im_start|>User: A{six}B\nC<image><image>{six}<end_of_utterance>\nAssistant:"
        assert files(submit) == [RED, SMALL, RED]
        assert [(image.width, image.height) for image in submit.images] == [(96, 64), (64, 32), (96, 64)]
        counts = [reply["usage"]["prompt_tokens"]]
        asked = {"input": turn(response_part, "input_text")}
        for path, body in (RESPONSES, asked), (MESSAGES, {"messages": turn(message_part), "max_tokens": 1}):
            other, reply = await run(rig, path, **body)
            assert (other.prompt, other.images) == (submit.prompt, submit.images)
            counts.append(reply["usage"]["input_tokens"])
        counts.append((await post(rig, f"{RESPONSES}/input_tokens", **asked))[1]["input_tokens"])
        counts.append((await post(rig, f"{MESSAGES}/count_tokens", messages=turn(message_part)))[1]["input_tokens"])
        assert counts == [len(submit.prompt)] * 5
        assert (await post(rig, "/tokenize", messages=turn(chat_part)))[1]["tokens"] == submit.prompt
        assert not rig.router._frontend._images.held.total

    see(scenario)


def test_images_in_tool_results_follow_their_results_into_the_order_of_the_calls(see):
    results = {"b": GREEN, "a": SMALL}
    function = {"name": "look", "arguments": "{}"}
    chat = [user(text("Look")), {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in "ab"]}]
    chat += [{"role": "tool", "tool_call_id": id, "content": [chat_part(file)]} for id, file in results.items()]
    items = [user(text("Look")), *({"type": "function_call", "call_id": id, **function} for id in "ab")]
    items += [{"type": "function_call_output", "call_id": id, "output": [response_part(results[id])]} for id in "ba"]
    calls = [{"type": "tool_use", "id": id, "name": "look"} for id in "ab"]
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": [message_part(results[id])]} for id in "ba"]
    turns = [user(text("Look")), {"role": "assistant", "content": calls}, user(*blocks)]

    async def scenario(rig):
        submit, _ = await run(rig, messages=chat)
        assert files(submit) == [SMALL, GREEN]
        assert "<tool_response>\n<image><image>\n</tool_response>" in rig.spell(submit)
        assert (await run(rig, RESPONSES, input=items))[0].images == submit.images
        assert (await run(rig, MESSAGES, messages=turns, max_tokens=1))[0].images == submit.images

    see(scenario)


def test_a_stored_response_keeps_its_images_and_truncation_drops_old_ones(see):
    large = saved(drawing((256, 256)))  # 64 tokens, of a context of 256

    async def scenario(rig):
        first, reply = await run(rig, RESPONSES, input=[user(response_part(RED))])
        async with rig.http.get(
            f"{RESPONSES}/{reply['id']}/input_items", headers={"x-api-key": OPTIONS.api_key}
        ) as got:
            assert (await got.json())["data"][0]["content"] == [response_part(RED)]
        for count in 1, 2, 3:
            asked = {"input": [user(response_part(large))], "previous_response_id": reply["id"]}
            submit, reply = await run(rig, RESPONSES, **asked)
            assert files(submit) == [RED] + [large] * count and submit.images[0] == first.images[0]
        asked["previous_response_id"] = reply["id"]
        status, reply = await post(rig, RESPONSES, **asked)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "(262 of them for 5 image(s))" in reply["error"]["message"]
        assert set(files((await run(rig, RESPONSES, **asked, truncation="auto"))[0])) == {large}

    see(scenario)


def test_truncating_a_prompt_never_cuts_an_image(see):
    async def scenario(rig):
        messages = [user(chat_part(RED), text("and"), chat_part(SMALL))]
        whole, _ = await run(rig, messages=messages)
        for cut, kept in (whole.images[0].start, [RED, SMALL]), (whole.images[0].start + 1, [SMALL]):
            submit, _ = await run(rig, messages=messages, truncate_prompt_tokens=len(whole.prompt) - cut)
            assert files(submit) == kept and submit.prompt == whole.prompt[-len(submit.prompt) :]

    see(scenario)


@pytest.mark.parametrize("images", [[], [RED]])
def test_text_that_spells_a_placeholder_stays_text(see, images):
    async def scenario(rig):
        tools = [{"function": {"name": "draw", "description": "Writes <image>"}}]
        parts = [text("What is <image>"), *map(chat_part, images), text("<image><image>?")]
        submit, _ = await run(rig, messages=[user(*parts)], tools=tools)
        assert files(submit) == images
        assert rig.spell(submit).count("<image>") == 4 + 6 * len(images)

    see(scenario)


# Each writes a part as a family's template does, and treats some roles differently.
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% else %}{{ p.text | trim }}{% endif %}{% endfor %}{% endif %}"
)
TURNS = "{% for m in messages %}({{ m.role }})BODY{% endfor %}"
FENCED = PARTS.replace("IMAGE", "[<image>]")
NO_SYSTEM = "{% if m.role == 'system' and m.content is not string %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize(
    "body",
    [
        FENCED,
        NO_SYSTEM + FENCED,
        f"{{% if m.role == 'user' %}}{FENCED}{{% else %}}{{{{ m.content }}}}{{% endif %}}",
        PARTS.replace("IMAGE", "[{{ image_token }}]"),
    ],
    ids=["any role", "refuses a role", "prints other roles' parts", "by a variable"],
)
def test_an_image_in_any_role_is_written_as_the_template_writes_a_users(see, model, body):
    data = model.tokenizer._data
    special = (*data.special_tokens, ("image_token", "<image>"))
    data = replace(data, templates=(("default", TURNS.replace("BODY", body)),), special_tokens=special)
    roles = {"system": SMALL, "user": RED, "assistant": GREEN}

    async def scenario(rig):
        messages = [{"role": role, "content": [text("a"), chat_part(file)]} for role, file in roles.items()]
        submit, _ = await run(rig, messages=messages)
        assert files(submit) == [SMALL, RED, GREEN]
        assert rig.spell(submit) == f"(system)a[{'<image>' * 2}](user)a[{'<image>' * 6}](assistant)a[{'<image>' * 6}]"

    see(scenario, replace(model, tokenizer=Tokenizer(data)))


def test_a_placeholder_is_tokenized_with_its_neighbours_and_its_marker_may_differ_from_its_rows(see, model):
    rule = FixedRule(token=ROW, marker=FENCE, rows=3, row_text="<image>", end_text="<global-img>")
    source = TURNS.replace("BODY", "\n" + PARTS.replace("IMAGE", FENCE))
    tokenizer = Tokenizer(replace(model.tokenizer._data, templates=(("default", source),)))

    async def scenario(rig):
        submit, _ = await run(rig, messages=[user(chat_part(RED), chat_part(GREEN))])
        assert files(submit) == [RED, GREEN]
        assert submit.prompt == tokenizer.encode("(user)\n" + rule.expand(1, 1).text * 2, False)
        submit, _ = await run(rig, messages=[user(text(f"{FENCE}<image>"), chat_part(RED))])
        assert files(submit) == [RED] and submit.prompt.count(tokenizer.vocabulary.added[FENCE]) == 1

    see(scenario, replace(model, tokenizer=tokenizer, images=rule))


def test_images_take_the_processors_template_if_the_tokenizers_knows_only_text(see, model, folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (copy / "chat_template.jinja").write_text(plain := TURNS.replace("BODY", "{{ m.content }}"))

    async def scenario(rig):
        assert rig.spell((await run(rig, messages=[user(text("a"))]))[0]) == "(user)a"
        assert rig.spell((await run(rig, messages=[user(chat_part(SMALL))]))[0]).startswith("<|im_start|>User:<image>")

    async def replaced(rig):
        assert "never writes <image> for an image" in await refusal(rig, chat_part(RED))

    see(scenario, replace(model, tokenizer=Tokenizer.load(copy, [])))
    see(replaced, replace(model, tokenizer=Tokenizer.load(copy, [], plain)))


def test_a_bad_image_is_a_400_that_says_where_it_is(see, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(RED)
    problems = {
        RED[:-99]: "is damaged",
        b"": "is empty",
        "data:image/png;base64,a?b": "is not valid base64",
        "data:image/png;base64": "has a data: URL with no comma",
        saved(drawing((402, 2))): "does not suit this model: it is 402 by 2 pixels",
        str(path): "A file path is never read",
        path.as_uri(): "A file path is never read",
        base64.b64encode(RED).decode(): "Send the file as a data: URL",
        "http://127.0.0.1:1/": "which is not in the server's --allowed-media-domains",
    }

    async def scenario(rig):
        for file, problem in problems.items():
            message = await refusal(rig, chat_part(RED), chat_part(file))
            assert message.startswith("The image at messages[0].content[1] ") and problem in message
        _, reply = await post(rig, RESPONSES, input=[user(response_part(RED[:-99]))])
        assert (reply["error"]["param"], reply["error"]["code"]) == ("input[0].content[0]", "invalid_image")
        _, reply = await post(rig, RESPONSES, input=[user({"type": "input_image", "file_id": "file-1"})])
        assert reply["error"]["param"] == "input[0].content[0].file_id"
        result = {"type": "tool_result", "tool_use_id": "a", "content": [message_part(RED[:-99])]}
        status, reply = await post(rig, MESSAGES, messages=[user(result)], max_tokens=1)
        assert status == 400 and "messages[0].content[0].content[0] is damaged" in reply["error"]["message"]
        for source in None, "a", {"type": []}, {"type": "base64"}, {"type": "url", "url": 1}, {"type": "file"}:
            status, reply = await post(
                rig, MESSAGES, messages=[user({"type": "image", "source": source})], max_tokens=1
            )
            assert status == 400 and "messages[0].content[0].source" in reply["error"]["message"]
        assert await refusal(rig, {"type": "image_url"}) == "messages[0].content[0].image_url is required."
        assert rig.replica.commands.empty() and not rig.router._frontend._images.held.total

    see(scenario)


def test_a_model_without_images_says_so(see, served):
    async def scenario(rig):
        assert "this model takes no images, as it has no tower." in await refusal(rig, chat_part("http://127.0.0.1:1/"))

    see(scenario, served(no_images="it has no tower"))


@pytest.mark.parametrize("size", [0, 1, 2, 400_000])
def test_a_data_url_may_be_written_as_any_encoder_writes_it(size):
    file = RED + os.urandom(size)
    plain, wrapped = base64.b64encode(file).decode(), base64.encodebytes(file).decode()
    forms = [plain, plain.rstrip("="), wrapped, wrapped.replace("\n", "\r\n"), quote(plain, safe="")]
    urls = [f"data:image/jpeg;base64,{form}" for form in (*forms, base64.urlsafe_b64encode(file).decode())]
    for url in *urls, f" DATA:;name=a.png;BASE64,{plain}\n", f"data:image/png,{quote(file)}":
        assert read_data_url(ChatImage("a", url)) == file


@pytest.fixture
def decoded(monkeypatch):
    """Lists the files that were decoded."""
    seen, check = [], ImageChecker.check
    monkeypatch.setattr(ImageChecker, "check", lambda self, image: seen.append(image.data) or check(self, image))
    return seen


def test_limits_hold_before_any_image_is_decoded(see, decoded):
    padded = RED.ljust(limits.MAX_IMAGE_BYTES, b"\0")
    huge = bytearray(saved(drawing(), "BMP"))
    huge[18:26] = (9000).to_bytes(4, "little") * 2

    async def scenario(rig):
        assert "more than 128 images" in await refusal(rig, *[chat_part(SMALL)] * 129)
        assert "content[1] has 9000 x 9000 pixels" in await refusal(rig, chat_part(RED), chat_part(bytes(huge)))
        assert "content[1] has more than 20971520 bytes" in await refusal(rig, chat_part(RED), chat_part(padded + b"0"))
        assert not decoded
        assert "for each of 13 choices" in await refusal(rig, part := chat_part(padded), n=13)
        assert files((await run(rig, messages=[user(part)]))[0]) == [padded]
        assert (await post(rig, "/v1/completions", prompt=part["image_url"]["url"]))[0] == 413

    see(scenario)


def test_an_image_is_decoded_once_and_the_cache_is_bounded(see, decoded, monkeypatch):
    monkeypatch.setattr(loader, "KEPT_SIZES", 2)

    async def scenario(rig):
        for images in [RED, RED], [RED, GREEN], [RED], [SMALL], [RED], [GREEN]:
            await run(rig, messages=[user(*map(chat_part, images))])
        assert decoded == [RED, GREEN, SMALL, GREEN]

    see(scenario)


@pytest.fixture
def two_keys(tmp_path):
    (path := tmp_path / "keys.yaml").write_text("version: 1\nkeys:\n- name: other\n  key: other-secret-0123456789\n")
    return str(path)


def test_one_keys_images_hold_up_no_other_key_and_no_text(see, two_keys, monkeypatch):
    release, stuck, check = threading.Event(), threading.Semaphore(0), ImageChecker.check

    def slowly(self, image):
        if image.data != RED:
            stuck.release()
            release.wait()
        return check(self, image)

    monkeypatch.setattr(ImageChecker, "check", slowly)

    async def scenario(rig):
        bodies = [[user(chat_part(GREEN + bytes(i)))] for i in range(6)]
        flood = asyncio.gather(*(post(rig, "/tokenize", messages=messages) for messages in bodies))
        try:
            await asyncio.to_thread(lambda: stuck.acquire() and stuck.acquire())
            await run(rig, key="other-secret-0123456789", messages=[user(chat_part(RED))])
            await run(rig, messages=[user(text(" " * 5000))], truncate_prompt_tokens=9)
        finally:
            release.set()
        assert {status for status, _ in await flood} == {200}

    see(scenario, api_keys_file=two_keys)


def test_open_requests_share_a_budget_for_their_files(see, two_keys, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_IMAGE_BYTES", len(RED) + len(SMALL) - 1)

    async def scenario(rig):
        pending = asyncio.create_task(post(rig, CHAT, messages=[user(chat_part(SMALL))]))
        submit = await rig.replica.commands.get()
        assert (await post(rig, CHAT, messages=[user(chat_part(RED))]))[0] == 429
        await run(rig, key="other-secret-0123456789", messages=[user(chat_part(RED))])
        rig.replica.send(Output(submit.id, [260], cached_tokens=0, finish="length"))
        await pending
        await run(rig, messages=[user(chat_part(RED))])

    see(scenario, api_keys_file=two_keys)


@pytest.mark.parametrize(("cause", "problem"), [(signal.SIGSEGV, "crashes the decoder"), (signal.SIGPROF, "over 10 s")])
def test_a_decoder_that_dies_fails_only_its_own_image(cause, problem, monkeypatch):
    checker = ImageChecker()
    assert checker.check(ChatImage("a", data=RED)) == (96, 64)
    decoder = checker._take()
    decoder.process.send_signal(cause)
    os.waitid(os.P_PID, decoder.process.pid, os.WEXITED | os.WNOWAIT)
    with monkeypatch.context() as patch, pytest.raises(ApiError, match=problem):
        patch.setattr(checker, "_take", lambda: decoder)
        checker.check(ChatImage("a", data=RED))
    assert checker.check(ChatImage("a", data=RED)) == (96, 64)
    checker.close()


def test_routing_tells_images_apart_and_failover_sends_them_again(see):
    async def scenario(rig):
        pending, submits, hashes = [], [], []
        for file in RED, GREEN:
            pending.append(asyncio.create_task(post(rig, CHAT, messages=[user(chat_part(file), text("Hello " * 20))])))
            submits.append(await rig.replica.commands.get())
        for request in sorted(rig.fleet.dispatcher.requests, key=lambda request: request.number):
            hashes.append(set(request.sequences[0].hashes))
        assert submits[0].prompt == submits[1].prompt and hashes[0] and not hashes[0] & hashes[1]
        other = await join(rig)
        rig.replica.writer.close()
        for before, again in zip(submits, await other.take(2), strict=True):
            assert (again.prompt, again.images) == (before.prompt, before.images)
            other.send(Output(again.id, [260], cached_tokens=0, finish="length"))
        assert [status for status, _ in await asyncio.gather(*pending)] == [200, 200]

    see(scenario)


async def photo_site(requests):
    """Serves on loopback, and lists the paths that it is asked for. Returns its runner and its port."""

    async def handle(request):
        requests.append(request.path)
        if to := request.query.get("to"):
            return web.Response(status=302, headers={"Location": to})
        if request.path == "/loop":
            raise web.HTTPFound("/loop")
        if request.path == "/announced":
            return web.Response(body=b"a", headers={"Content-Length": str(limits.MAX_IMAGE_BYTES + 1)})
        if request.path in ("/endless", "/silent"):
            await (response := web.StreamResponse()).prepare(request)
            while True:
                await (response.write(bytes(1 << 20)) if request.path == "/endless" else asyncio.Event().wait())
        bodies = {"/red": RED, "/page": b"<html></html>", "/large": RED.ljust(limits.MAX_IMAGE_BYTES, b"\0")}
        return web.Response(body=bodies.get(request.path), status=200 if request.path in bodies else 404)

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return runner, runner.addresses[0][1]


def test_a_url_is_fetched_only_from_the_allowed_domains_within_bounds(model, cluster_state, monkeypatch):
    async def main():
        (ours, port), (theirs, closed) = await photo_site(asked := []), await photo_site(forbidden := [])
        site, other = f"http://127.0.0.1:{port}", f"127.0.0.1:{closed}"
        problems = {
            f"http://{other}/red": f"has a URL at '{other}', which is not in",
            f"http://127.0.0.1:{port}@{other}/red": f"has a URL at '{other}'",
            f"{site}/?to=http://{other}/red": f"redirects to a URL at '{other}', which is not in",
            f"{site}/?to=//{other}/red": f"redirects to a URL at '{other}'",
            f"{site}/?to=file:///photo.png": "redirects to 'file:///photo.png', which is not an http or https URL",
            f"{site}/loop": "redirects more than 5 times",
            f"{site}/missing?signature=secret": "could not be fetched: 127.0.0.1 answered with the status 404",
            f"https://127.0.0.1:{port}/red": "could not be fetched",
            f"{site}/page": "is SVG or HTML",
            f"{site}/announced": "has more than 20971520 bytes",
            f"{site}/endless": "has more than 20971520 bytes",
        }
        async with asyncio.timeout(120), serving(model, cluster_state, "ready", allowed_media_domains=site[7:]) as rig:
            submit, _ = await run(rig, messages=[user(*[chat_part(f"{site}/?to=/red")] * 2, chat_part(GREEN))])
            assert files(submit) == [RED, RED, GREEN] and asked == ["/", "/red"]
            assert files((await run(rig, MESSAGES, messages=[user(message_part(f"{site}/red"))], max_tokens=1))[0]) == [
                RED
            ]
            for url, problem in problems.items():
                assert problem in await refusal(rig, chat_part(url))
            assert "the request's images past 50331648 bytes" in await refusal(rig, *[chat_part(f"{site}/large")] * 3)
            monkeypatch.setattr(limits, "FETCH_SECONDS", 0.1)
            assert "did not arrive within 0.1 s" in await refusal(rig, chat_part(f"{site}/silent"))
            assert not forbidden and not rig.router._frontend._images.held.total
        await asyncio.gather(ours.cleanup(), theirs.cleanup())

    asyncio.run(main())


def test_a_domain_matches_whole_names():
    """Nothing is fetched here."""
    fetcher = ImageFetcher('["Photos.example", "*.cdn.example", "bücher.example:443", "[::1]"]')
    for url in "photos.example:81", "PHOTOS.example.", "a.b.cdn.example", "xn--bcher-kva.example", "[::1]:81":
        assert fetcher.locate(ChatImage("a", f"https://{url}/a.png")).path == "/a.png"
    others = "a.photos.example", "photos.example.test", "cdn.example", "acdn.example", "bücher.example:81"
    others += "a.test\0.cdn.example", "a.test .cdn.example", ".cdn.example"
    for url in *others, "photos.example@a.test", "a.test#@photos.example", "a.test/.cdn.example", "[::2]", "[", "":
        with pytest.raises(ApiError):
            fetcher.locate(ChatImage("a", f"https://{url}/a.png"))
    for setting in "*", "https://photos.example", "photos.example/a", "photos.example:99999":
        with pytest.raises(SetupError, match="is not a host"):
            parse_domains(setting)
