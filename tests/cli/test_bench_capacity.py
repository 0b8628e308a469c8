"""`shardline bench --find-capacity`."""

import asyncio
import csv
import json
import re
from itertools import repeat
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from foreign import events, foreign_server
from shardline.bench.capacity import Search, SteadyState, hold, summarize
from shardline.bench.command import bench
from shardline.bench.prompts import Prompt
from shardline.bench.remote.endpoint import Reply
from shardline.bench.report.plot import Curve, Point, draw
from shardline.bench.settings import CapacitySettings
from shardline_core.errors import SetupError


def find(url, *flags):
    arguments = ["--url", url, "--find-capacity", "--output-len", 4, "--runs", 1, *flags]
    return CliRunner().invoke(bench, list(map(str, arguments)), catch_exceptions=False)


def test_the_search_is_exact_for_few_users_and_within_a_twentieth_for_many():
    for capacity in range(1100):
        search, tried = Search(1000), []
        while users := search.next:
            tried.append(users)
            search.record(users, users <= capacity)
        assert min(capacity, 1000) / (1.05 if capacity > 20 else 1) <= search.held <= min(capacity, 1000)
        assert len(tried) == len(set(tried)) <= 16


def test_the_load_is_full_for_as_long_as_a_measured_request_runs():
    running, asked, alone = set(), [], []

    async def complete(prompt, _, reply):
        asked.append(prompt.max_tokens)
        running.add(id(reply))
        for _ in range(prompt.max_tokens):
            await asyncio.sleep(0)
            if len(running) < 4:
                alone.append(id(reply))
        running.remove(id(reply))

    stretch = asyncio.run(hold(SimpleNamespace(complete=complete), 4, 9, repeat((Prompt("a", 8), ""))))
    assert asked[:5] == [2, 4, 6, 8, 8] and len(stretch.measured) == 9
    assert all(reply.sent >= stretch.began and id(reply) not in alone for reply in stretch.measured)


@pytest.mark.parametrize(
    ("limits", "missed"),
    [
        ({"max_ttft_ms": 2000, "max_tpot_ms": 1500}, ""),
        ({"max_ttft_ms": 1999}, "the first token"),
        ({"max_tpot_ms": 1499}, "the time per token"),
        ({"max_ttft_ms": 1000, "max_tpot_ms": 500, "percentile": 50}, ""),
    ],
)
def test_a_load_is_judged_by_its_measured_requests_and_credited_with_every_token(limits, missed):
    fast = Reply(sent=10, arrivals=[11, 11.5, 12], ended=12, output_tokens=3)
    slow = Reply(sent=10, arrivals=[12, 13, 15], ended=15, output_tokens=3)
    other = Reply(sent=0, arrivals=[9, 14, 14.5, 16], ended=16, output_tokens=8)
    stretch, server = SteadyState(10, [fast, slow], [other, fast, slow]), SimpleNamespace(url="", model="")
    row = summarize("", server, "1/3", 3, stretch, CapacitySettings(**limits))
    assert (row.missed, row.held, row.decode_tps, row.total_tps) == (missed, not missed, 1, (3 + 3 + 4) / 5)


def test_it_finds_where_a_server_starts_to_refuse_and_plots_the_way_there(tmp_path):
    """With answers of 840 tokens, only the first user of more than five asks for fewer than 168."""
    plot, sheet = tmp_path / "capacity.svg", tmp_path / "capacity.csv"
    with foreign_server(lambda _, body: 429 if 4 < body["max_tokens"] < 168 else events(body, per_chunk=1)) as server:
        flags = ["--max-ttft-ms", 600_000, "--output-len", 840, "--json", "--plot", plot, "--csv", sheet]
        found = json.loads(find(server.url, *flags).stdout)
    assert (found["capacity"], found["capacities"][0]["limited_by"]) == (5, "refusals")
    assert [row["users"] for row in csv.DictReader(sheet.read_text().splitlines())] == ["1", "2", "4", "8", "6", "5"]
    assert "tokens/s per user" in plot.read_text()


def test_a_plot_labels_the_loads_around_the_capacity_and_none_over_another(tmp_path):
    speeds = {101: 40, 102: 20, 104: 10.2, 105: 10.1, 106: 10, 107: 9.9, 108: 9.8}
    points = [Point(50, speed, f"#{users}", "held" if users <= 106 else "missed") for users, speed in speeds.items()]
    draw(plot := tmp_path / "plot.svg", "", [Curve("", "", "", ("held", "missed"), points)])
    assert sorted(re.findall(r"<!-- #(\d+) -->", plot.read_text())) == ["101", "102", "106", "107"]


def test_it_says_when_no_limit_was_reached_or_none_can_be_met():
    with foreign_server(lambda _, body: events(body)) as server:
        assert "3 user(s)" in (out := find(server.url, "--max-tpot-ms", 600_000, "--max-users", 3).stdout)
        assert "limited by --max-users" in out
        assert "0 users" in find(server.url, "--max-ttft-ms", 1e-6).stdout
        assert "chooses the load" in find(server.url, "--max-ttft-ms", 1, "--concurrency", 2).stderr
        with pytest.raises(SetupError, match="needs a limit"):
            find(server.url)


def test_a_reply_that_comes_in_one_chunk_is_timed_whole():
    reply = Reply(sent=10, arrivals=[12], ended=12, output_tokens=8)
    assert SteadyState(10, [reply], [reply]).token_times == [0.25]


def test_a_search_that_fails_leaves_those_before_it_shown(capsys):
    with foreign_server(lambda _, body: 400 if len(body["prompt"]) > 1000 else events(body)) as server:
        flags = f"--url {server.url} --find-capacity --max-ttft-ms 600000 --max-users 2 --input-len 8,2000 --json"
        with pytest.raises(SetupError, match="did not serve one user at 2000/128"):
            bench.main(flags.split(), standalone_mode=False)
    found = json.loads(capsys.readouterr().out)
    assert (found["capacity"], [each["users"] for each in found["capacities"]]) == (None, [2])
