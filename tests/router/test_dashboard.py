"""The dashboard in Chromium, in front of scripted replicas. The server has an API key, which the page is not given."""

import asyncio
import json
import time

import pytest
from msgspec.structs import replace

from browser import chromium, new_tab
from rig import DONE, OPTIONS, answer, ask, join, open_stream, status, status_of
from shardline_cluster.state import NodeFault, OperationFailed, RankState
from shardline_core.admin.record import Progress
from shardline_core.errors import SetupError
from shardline_core.messages import CacheStats, Cancel, Output, TierStats
from shardline_core.served import Pooling

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"
THE = 260
ADMIN = {"Authorization": f"Bearer {OPTIONS.admin_key}"}
API = {"Authorization": f"Bearer {OPTIONS.api_key}"}


@pytest.fixture(scope="module")
def devtools():
    with chromium() as address:
        yield address


async def with_ranks():
    """Rank 1 of r0 keeps two cores busy, and r1 does not answer."""
    busy = {"replica": "r0", "rank": 1, "result": {"private_bytes": 2.5e9, "cpu_seconds": 2 * time.monotonic()}}
    raise OperationFailed("r1 died", results=[busy, {"replica": "r1", "rank": 0, "error": "it died"}])


@pytest.fixture
def browse(run, devtools):
    """Runs a scenario with the page open."""

    def browse(scenario, key=OPTIONS.admin_key, **options):
        async def with_tab(rig):
            rig.controller.memory = with_ranks
            async with new_tab(devtools) as tab:
                await tab.open(f"{rig.url}/dashboard/")
                if key:
                    await tab.enter("#key", key)
                    await tab.shows("#health", "1 of 1 replica up")
                await scenario(rig, tab)
                assert all(url.startswith(f"{rig.url}/") and "secret" not in url for url in tab.urls)
                assert await tab.value("document.querySelectorAll('main :is(img, script, b)').length") == 0

        run(with_tab, **options)

    return browse


def test_only_the_admin_key_opens_the_page_until_it_is_locked(browse):
    async def scenario(rig, tab):
        for wrong in (OPTIONS.api_key, "ключ"):
            await tab.value("document.getElementById('gate-error').replaceChildren()")
            await tab.enter("#key", wrong)
            assert "org/model" not in await tab.shows("body", "That is not the admin key")
        await tab.enter("#key", f" {OPTIONS.admin_key} ")
        await tab.shows("#model", "org/model")
        await tab.open(f"{rig.url}/dashboard")
        await tab.shows("#model", "org/model")
        await tab.click("#lock")
        assert "org/model" not in await tab.value("document.documentElement.outerHTML")
        await tab.open(f"{rig.url}/dashboard")
        await tab.shows("#gate", "Admin key")

    browse(scenario, key=None)


def test_replicas_ranks_and_operations_are_shown_live_and_as_text(browse):
    async def scenario(rig, tab):
        other = await join(rig)
        ranks = tuple(RankState(rank, 4240 + rank, f"node-{rank}", "cpu", 3, 135_000_000) for rank in range(2))
        starting = replace(other.state("starting"), progress=Progress("loading", 1, 4), error=MARKUP, restarts=1)
        rig.publish(replace(rig.replica.state(), tp=2, ranks=ranks), starting, progress=Progress("preparing", 3, 4))
        _stream, submit = await open_stream(rig)
        rig.replica.send(
            Output(submit.id, [THE] * 4, accepted=3, rejected=1), running=2, waiting=1, preemptions=3, kv_use=0.5
        )
        for source in (MARKUP, "next"):
            await rig.http.post("/admin/load", json={"source": source}, headers=ADMIN)

        load = ["Running 2 of 2", "Waiting 1 of 1", "KV cache 50%", "3 preemptions"]
        load += ["75% of drafts accepted", "2.5 tokens a step"]
        await tab.shows("[data-key=r0]", "ready", *load, "0 node-0 4240 cpu 135 MB")
        await tab.shows("[data-key=r1]", "starting", "Loading 25%", "1 restart", MARKUP)
        await tab.shows("#health", "1 of 2 replicas up")
        await tab.shows("#operations", f"running load source {MARKUP}", "Preparing 75%", "queued load source next")
        while await tab.text("[data-key=r0] [data-part=speed]") == "0":
            rig.replica.send(Output(submit.id, [THE]), running=2)
            await asyncio.sleep(0.2)
        await tab.shows("[data-key=r0]", "1 node-1 4241 cpu 135 MB 2.5 GB 200%")
        await tab.shows("#tiles", "Sequences peak 2 2 running")
        await tab.resize(375, 700)
        assert await tab.value("document.documentElement.scrollWidth <= innerWidth")
        assert await tab.value("[...document.querySelectorAll('.ranks')].every(e => e.scrollWidth <= e.clientWidth)")

        rig.controller.outcomes.put_nowait(SetupError("<b>No such model</b>"))
        rig.publish(rig.replica.state(), node_faults=(NodeFault("5f0c", "10.0.0.7", "gpu-3", MARKUP),))
        await tab.shows("#faults", f"Node 10.0.0.7 (gpu-3) gets no ranks: {MARKUP}")
        rig.publish(rig.replica.state(), source_faults=("A rollback would fail: it is gone.",))
        await tab.shows("#faults", "A rollback would fail")
        await tab.shows("#operations", "failed load", "<b>No such model</b>", "running load source next")
        await tab.click("#operations button:not([hidden])")
        assert "Cancel" not in await tab.shows("#operations", "cancelled load source next")
        await tab.shows("#health", "1 of 1 replica up")
        assert await tab.text("[data-key=r1]") == ""
        await rig.router.close()
        await tab.shows("#health", "No answer since")

    browse(scenario)


def test_a_replicas_role_tiers_transfers_and_faults_are_shown(browse):
    async def scenario(rig, tab):
        reader = await join(rig, "p0")
        store = TierStats(used_bytes=4 * 10**9, capacity_bytes=16 * 10**9, read_tokens=4096, faults={"full": 2})
        reader.report(cache=CacheStats({"store": store, "peer": TierStats(written_bytes=170_000_000)}))
        tiers = ["KV store 4 GB of 16 GB", "4,096 tokens from the store", "170 MB sent", "2 faults in the store: full"]
        assert "Host KV" not in await tab.shows("[data-key=p0]", "prefill", "0 prompts read", *tiers)
        assert "store" not in await tab.text("[data-key=r0]")

    browse(scenario)


def test_the_chat_streams_text_and_shows_the_replica_and_what_was_cached(browse, byte_level):
    async def scenario(rig, tab):
        await tab.enter("#message", f"Say {MARKUP}")
        first, reply = await rig.replica.commands.get(), byte_level.encode(f"{MARKUP} é🙂", False)
        rig.replica.send(Output(first.id, reply[:-1], cached_tokens=0))
        await tab.shows(".turn", f"Say {MARKUP} {MARKUP} é", "replica r0")
        rig.replica.send(Output(first.id, reply[-1:], finish="stop"))
        await tab.shows(".turn", "é🙂", f"0 of {len(first.prompt)} prompt tokens cached", f"{len(reply)} tokens")

        await tab.enter("#message", "Again")
        second = await rig.replica.commands.get()
        assert second.prompt[: len(first.prompt) + len(reply)] == first.prompt + reply
        rig.replica.send(Output(second.id, [THE], cached_tokens=48, finish="stop"))
        await tab.shows(".turn:last-child", f"48 of {len(second.prompt)} prompt tokens cached")

        await tab.click("#clear")
        await tab.enter("#message", "Go on")
        third = await rig.replica.commands.get()
        assert len(third.prompt) < len(first.prompt)
        rig.replica.send(Output(third.id, [THE], cached_tokens=0))
        await tab.shows(".turn", "Go on the")
        await tab.click("#send")
        assert await rig.replica.commands.get() == Cancel(third.id)
        await tab.shows(".turn", "stopped")

    browse(scenario)


def test_a_chat_that_fails_says_why_and_keeps_the_question(browse):
    async def scenario(rig, tab):
        await tab.enter("#message", "word " * 300)
        await tab.shows(".turn .error", "256")
        assert await tab.value("document.getElementById('message').value") == "word " * 300

        await tab.enter("#message", "Hello")
        submit = await rig.replica.commands.get()
        rig.replica.send(Output(submit.id, [THE], cached_tokens=0))
        await tab.shows(".turn:last-child", "Hello the")
        rig.replica.send(Output(submit.id, finish="error", error=MARKUP))
        await tab.shows(".turn:last-child .error", f"Generation failed: {MARKUP}")

    browse(scenario)


async def metrics(rig):
    async with rig.http.get("/metrics", headers=API) as response:
        return await response.text()


def test_requests_that_wait_in_the_router_are_counted(browse):
    async def scenario(rig, tab):
        _stream, _ = await open_stream(rig)
        rig.publish(rig.replica.state("failed"))
        new = ask(rig)
        await tab.shows("#tiles", "0 running, 2 waiting")
        assert (await status(rig))["waiting_requests"] == 2
        assert "shardline_waiting_requests 2.0" in await metrics(rig)
        new.cancel()
        await tab.shows("#tiles", "0 running, 1 waiting")

    browse(scenario)


def test_a_stopping_server_is_not_green(browse):
    async def scenario(rig, tab):
        _stream, _ = await open_stream(rig)
        assert "shardline_stopping 0.0" in await metrics(rig)
        draining = asyncio.create_task(rig.router.drain(600))
        await tab.shows("#health[data-tone=bad]", "Stopping")
        assert (await status(rig))["stopping"] and "shardline_stopping 1.0" in await metrics(rig)
        draining.cancel()

    browse(scenario)


def test_a_failed_operation_outlasts_later_ones(browse):
    async def scenario(rig, tab):
        for number, outcome in enumerate([SetupError("No such model"), *[DONE] * 7]):
            rig.controller.outcomes.put_nowait(outcome)
            await rig.http.post("/admin/load", json={"source": f"step-{number}"}, headers=ADMIN)
        text = await tab.shows("#operations", "done load source step-7")
        assert "failed load source step-0" in text and "step-2" not in text

    browse(scenario)


def test_the_page_names_the_weights_that_were_loaded(browse):
    async def scenario(rig, tab):
        rig.publish(rig.replica.state(), source=f"/models/{MARKUP}")
        await tab.shows(".served", f"/models/{MARKUP} served as org/model")
        assert (await status(rig))["source"] == f"/models/{MARKUP}"
        rig.publish(rig.replica.state(), source="org/model@0123456789ab")
        while "served as" in await tab.text(".served"):
            pass
        assert await tab.value("document.title") == "org/model · Shardline"

    browse(scenario)


def test_a_reload_claims_only_the_time_that_it_has_watched_and_outlasts_failed_polls(browse):
    async def scenario(rig, tab):
        await tab.call("Network.setBlockedURLs", urls=["*/admin/dashboard"])
        await tab.open(f"{rig.url}/dashboard")
        await tab.shows("#gate", "The router does not answer")
        await tab.call("Network.setBlockedURLs", urls=[])
        await tab.shows("#health", "1 of 1 replica up")
        assert "none in 60 s" not in await tab.shows("#tiles", "none in")

    browse(scenario)


def test_a_restart_that_the_page_missed_gives_no_negative_rate(browse):
    async def scenario(rig, tab):
        await tab.value("""import("./dashboard/history.js").then(({ History }) => {
            const history = new History(), reading = { replicas: [], waiting_requests: 0 };
            history.add({ ...reading, boot_id: "a", uptime: 5, totals: { r0: { generated: 900 } } });
            for (const [uptime, generated] of [[8, 10], [9, 30]]) {
                history.add({ ...reading, boot_id: "b", uptime, totals: { r0: { generated } } });
            }
            document.getElementById("no-turns").textContent = `grew by ${history.last(60).generated}.`;
        })""")
        assert await tab.shows("#no-turns", "grew by") == "grew by 20."
        async with rig.http.get("/admin/dashboard", headers=ADMIN) as response:
            assert (await response.json())["boot_id"]

    browse(scenario)


@pytest.mark.parametrize(("share", "shown"), [(0.004, "0.4%"), (0.00002, "<0.1%")])
def test_a_little_of_a_large_cache_does_not_read_as_none(browse, share, shown):
    async def scenario(rig, tab):
        rig.publish(replace(rig.replica.state(), kv_cache_tokens=2_000_000))
        rig.replica.send(running=2, kv_use=share)
        await tab.shows("[data-key=r0]", f"KV cache {shown} of 2,000,000")
        await tab.shows("#tiles", f"{shown} in use")

    browse(scenario)


def test_a_double_click_sends_once_and_an_early_stop_gives_the_question_back(browse):
    async def scenario(rig, tab):
        await tab.value("document.getElementById('message').value = 'Hello'")
        await tab.click("#send", times=2)
        first = await answer(rig, THE, finish="stop")
        assert "stopped" not in await tab.shows(".turn", "Hello the", "prompt tokens cached")

        await tab.enter("#message", "Again")
        second = await rig.replica.commands.get()
        assert second.prompt[: len(first.prompt)] == first.prompt
        await tab.click("#send", times=2)
        await tab.shows(".turn:last-child", "Again", "stopped")
        assert await tab.value("document.getElementById('message').value") == "Again"

    browse(scenario)


def test_an_answer_that_failed_over_names_both_replicas(browse):
    async def scenario(rig, tab):
        await tab.enter("#message", "Hello")
        rig.replica.send(Output((await rig.replica.commands.get()).id, [THE], cached_tokens=0))
        await tab.shows(".turn", "Hello the", "replica r0")
        other = await join(rig)
        rig.publish(rig.replica.state("failed"), other.state())
        other.send(Output((await other.commands.get()).id, [THE], finish="stop"))
        await tab.shows(".turn", "Hello the the", "replica r0, then r1")

    browse(scenario)


def test_a_phones_header_does_not_overlap_when_the_connection_is_lost(browse):
    async def scenario(rig, tab):
        await tab.resize(390, 700)
        await rig.router.close()
        await tab.shows("#health", "No answer since")
        assert await tab.value(
            "[...document.querySelector('header').children].every(e => e.scrollWidth <= e.clientWidth)"
        )

    browse(scenario)


def row(name):
    return f"#models [data-key={json.dumps(name)}]"


def test_every_model_is_listed_and_the_page_describes_the_chosen_one(browse):
    async def scenario(rig, tab):
        embedding = replace(rig.fleet.model, pooling=Pooling(task="embed", dimensions=8))
        await rig.add_model("embedder", embedding)
        other, _ = await rig.add_model(MARKUP), await rig.add_model("spare", on_demand=True)
        await tab.shows(
            "#models", "org/model serving generate", "embedder serving embed", f"{MARKUP} serving", "spare idle"
        )

        await tab.click(row("spare"))
        assert "r0" not in await tab.shows("#fleet", "starts on its next request")
        await tab.open(f"{rig.url}/dashboard?again#model=embedder")
        await tab.shows(".served", "embedder")
        assert "KV cache" not in await tab.shows("#fleet", "input tokens/s", "r0 ready")

        await tab.click(row(MARKUP))
        await tab.shows(".served", MARKUP)
        assert await tab.value("document.getElementById('chat-model').length") == 3
        await tab.enter("#message", "Hello")
        await answer(other, THE, finish="stop")
        await tab.shows(".turn", "Hello the")
        await tab.resize(375, 700)
        assert await tab.value("document.documentElement.scrollWidth <= innerWidth")

        await rig.router.remove(other.deployment)
        await tab.shows(".served", "org/model")

    browse(scenario)


def test_each_change_is_confirmed_sent_for_the_chosen_model_and_followed_to_its_end(browse):
    async def scenario(rig, tab):
        await rig.add_model("a/b #1")
        await tab.shows("#models", "a/b #1")
        await tab.click(row("a/b #1"))
        await tab.shows(".served", "a/b #1")
        for action, typed, question, expected in [
            ("load", MARKUP, f"of a/b #1 with {MARKUP}?", {"route": "load", "source": MARKUP}),
            ("quantize", None, "from none to int8?", {"route": "quantize", "scheme": "int8"}),
            ("scale", "0:2", "to 0:2 replica(s)?", {"route": "scale", "replicas": "0:2"}),
            ("reshard", "2", "2 rank(s)?", {"route": "reshard", "tp": 2}),
            ("rollback", None, "Undo the last change", {"route": "rollback"}),
            ("remove", None, "Remove a/b #1 and", {"route": "remove-model", "name": "a/b #1"}),
            ("add", "org/new", "Serve org/new?", {"route": "models", "source": "org/new", "name": "org/new"}),
        ]:
            await tab.click(f"[data-action={action}]")
            if typed:
                await tab.enter("#fields input", typed)
            elif action == "quantize":
                await tab.click("#continue", times=2)
            await tab.shows("#question", question)
            assert rig.controller.commands.empty()
            await tab.click("#confirm")
            command = await rig.controller.commands.get()
            assert {name: getattr(command, name) for name in expected} == expected
            assert action in ("add", "remove") or command.model == "a/b #1"
            rig.controller.outcomes.put_nowait(DONE)
            await tab.shows("#outcome", "Done in")
            await tab.click("#close")
        await tab.shows("#operations", "add-model", "source org/new", "dashboard")

    browse(scenario)


def test_a_change_shows_its_progress_and_why_it_was_refused_failed_or_stopped(browse):
    async def scenario(rig, tab):
        await tab.click("[data-action=scale]")
        await tab.enter("#fields input", "many")
        await tab.click("#confirm")
        await tab.shows("#dialog", "Replicas", "Invalid replicas", "Continue")
        await tab.click("#close")

        await tab.click("[data-action=load]")
        await tab.enter("#fields input", "org/next")
        await tab.click("#confirm")
        await rig.controller.commands.get()
        rig.publish(rig.replica.state(), progress=Progress("preparing", 3, 4))
        await tab.shows("#dialog", "Preparing 75%")
        rig.controller.outcomes.put_nowait(SetupError(MARKUP))
        assert "Done" not in await tab.shows("#dialog", MARKUP)

        for button in ("#back", "#continue", "#confirm"):
            await tab.click(button)
        assert (await rig.controller.commands.get()).source == "org/next"
        await tab.shows("#stop")
        await tab.click("#stop")
        await tab.shows("#dialog-error", "cancelled")
        assert await tab.value("document.querySelectorAll('dialog :is(img, script, b)').length") == 0
        await tab.click("#close")
        await tab.click("#lock")
        assert "org/" not in await tab.value("document.documentElement.outerHTML")

    browse(scenario)


def test_the_files_need_no_key_and_the_data_needs_the_admin_key(run):
    async def scenario(rig):
        async with rig.http.get("/dashboard") as page:
            assert "default-src 'none'" in page.headers["Content-Security-Policy"]
            assert "unsafe" not in page.headers["Content-Security-Policy"]
        paths = ["/dashboard/page.js", "/dashboard/routes.py", "/dashboard/..%2Froutes.py", "/dashboards"]
        assert await asyncio.gather(*(status_of(rig, path) for path in paths)) == [200, 404, 404, 401]
        assert [await status_of(rig, "/admin/dashboard", key) for key in (None, OPTIONS.api_key)] == [401, 401]
        async with rig.http.post("/admin/chat", headers=API) as response:
            assert response.status == 401

    run(scenario)
