"""The files in deploy/monitoring, with a real Prometheus and a live server."""

import json
import math
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import requests
import yaml

from programs import installed
from serving import wait_until
from traffic import ask

FOLDER = Path(__file__).parents[2] / "deploy/monitoring"
RULES = [rule for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((FOLDER / "grafana/dashboards/shardline.json").read_text())["panels"]


@contextmanager
def prometheus(server, folder):
    """With our configuration, but this server's address and key, and in a hurry. Gives a caller of its API."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    job["authorization"]["credentials_file"] = "key"
    (folder / "key").write_text(server.api_key + "\n")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def call(route, **parameters):
        answer = requests.get(f"http://{address}/api/v1/{route}", parameters, timeout=60)
        assert answer.ok, answer.text
        return answer.json()["data"]

    def ready():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(f"http://{address}/-/ready", timeout=60).ok

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--scrape.discovery-reload-interval=100ms"]
    program = installed("prometheus", package="prometheus")
    with subprocess.Popen([program, *flags, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            wait_until(ready)
            yield call
        finally:
            process.kill()


def test_every_query_of_the_rules_and_of_grafana_has_data_under_load(server, tmp_path):
    # A rule has data only while it fires, so this asks for the measure that it compares with its threshold.
    queries = {re.fullmatch(r"(?s)(.*\S)\s+[<>] [\d.]+", rule["expr"])[1] for rule in RULES}
    queries |= {each["expr"].replace("$__rate_interval", "1m") for panel in PANELS for each in panel["targets"]}

    def has_data(query):
        values = [float(series["value"][1]) for series in call("query", query=query)["result"]]
        return values and all(map(math.isfinite, values))

    def load():
        list(users.map(ask, [server] * 2, range(2), range(2)))
        wait_until(partial(has_data, f"timestamp(shardline_open_requests) > {time.time()}"))

    with prometheus(server, tmp_path) as call, ThreadPoolExecutor() as users:
        for _ in range(2):  # a rate needs a sample from before the load and one from after
            load()
        assert [query for query in queries if not has_data(query)] == []
        for name in ("generated_tokens_total", "cached_tokens_total", "time_per_token_seconds_count"):
            assert call("query", query=f"rate(shardline_{name}{{replica='r0'}}[1m]) > 0")["result"]
        wait_until(lambda: [rule["health"] for rule in call("rules")["groups"][0]["rules"]] == ["ok"] * len(RULES))


def test_a_request_is_in_the_log_under_its_id(server):
    reply = server.client.completions.create(model=server.model, prompt="A private matter", max_tokens=2)
    server.wait_for_log(rf"\[{reply._request_id}\] /v1/completions 200 in \S+ s on r0: 3 tokens in")
    assert "private matter" not in server.log


def test_the_dashboard_reads_a_real_ranks_memory(server):
    headers = {"Authorization": f"Bearer {server.admin_key}"}
    [rank] = requests.get(f"{server.url}/admin/dashboard/ranks", headers=headers, timeout=60).json()["ranks"]
    assert (rank["replica"], rank["rank"]) == ("r0", 0)
    assert min(rank["result"]["private_bytes"], rank["result"]["cpu_seconds"]) > 0


def histogram(name, slow):
    return {f'shardline_{name}_seconds_bucket{{le="{bound}",': "0+60x40" if bound >= slow else "0x40"
            for bound in (0.1, 1, 20, 40, math.inf)}  # fmt: skip


# A sample a minute, in promtool's notation: 0+60x40 starts at 0 and grows by 60, 40 times.
HEALTHY = {
    "up{": "1x40",
    "process_cpu_seconds_total{": "0+30x40",
    "shardline_asleep{": "0x40",
    "shardline_replica_up{replica='r0',": "1x40",
    "shardline_replica_up{replica='r1',": "1x40",
    "shardline_restarts_total{replica='r0',": "0x15 1x2 2x22",
    "shardline_failovers_total{replica='r0',": "3x40",
    "shardline_failures_total{replica='r0',": "0+1x40",
    "shardline_request_duration_seconds_count{replica='r0',": "0+600x40",
    "shardline_refusals_total{reason='overloaded',": "0x28 9x12",
    "shardline_refusals_total{reason='asleep',": "0+60x40",
    "shardline_kv_cache_usage_ratio{replica='r0',": "0.9x40",
    "shardline_preemptions_total{replica='r0',": "0+1x40",
    **histogram("time_to_first_token", 1),
    **histogram("time_per_token", 0.1),
    **histogram("queue_wait", 1),
}
DOWN = {"shardline_replica_up{replica='r0',": "0x40", "shardline_replica_up{replica='r1',": "0x40"}
DOWN_ALERTS = ["NoReplica", "ReplicaDown"]
TROUBLES = [
    ({}, []),
    (DOWN | {"shardline_asleep{": "1x40"}, []),
    (DOWN, DOWN_ALERTS),
    ({"shardline_replica_up{replica='r1',": "0x40"}, ["ReplicaDown"]),
    ({"shardline_replica_up{model='b',replica='r0',": "0x40", "shardline_asleep{model='b',": "0x40"}, DOWN_ALERTS),
    ({"shardline_refusals_total{model='b',reason='start_failed',": "0+1x40"}, ["NoReplica"]),
    ({"up{": "0x40"}, ["Unreachable"]),
    ({"shardline_restarts_total{replica='r0',": "0x20 1 2 3x17"}, ["ReplicaRestarting"]),
    ({"shardline_failovers_total{replica='r0',": "0x25 1x15"}, ["Failovers"]),
    ({"shardline_failures_total{replica='r0',": "0+30x40"}, ["RequestsFailing"]),
    ({"shardline_refusals_total{reason='overloaded',": "0+5x40"}, ["Overloaded"]),
    (histogram("time_to_first_token", 40), ["SlowFirstToken"]),
    (histogram("time_per_token", 20), ["SlowTokens"]),
    (histogram("queue_wait", 40), ["LongQueue"]),
    ({"shardline_kv_cache_usage_ratio{replica='r0',": "0.99x40"}, ["KvCacheFull"]),
    ({"shardline_preemptions_total{replica='r0',": "0+30x40"}, ["Preempting"]),
    ({"process_cpu_seconds_total{": "0+59x40"}, ["RouterBusy"]),
    ({"shardline_router_up{router='2',": "0x40"}, ["RouterDown"]),
    ({"shardline_kv_tier_faults_total{replica='r0',tier='store',kind='full',": "0+1x40"}, ["KvTierFaults"]),
    ({"shardline_source_faults{": "1x40"}, ["SourceFault"]),
    ({"shardline_keys_file_fault{": "1x40"}, ["KeysFileFault"]),
]


def test_each_alert_fires_on_its_own_trouble_and_none_on_a_healthy_or_sleeping_server(tmp_path):
    assert {f"Shardline{name}" for _, names in TROUBLES for name in names} == {rule["alert"] for rule in RULES}
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": series + "job='shardline',instance='a'}", "values": values}
                for series, values in (HEALTHY | trouble).items()
            ],
            "promql_expr_test": [
                {
                    "expr": "group by (alertname) (ALERTS{alertstate='firing'})",
                    "eval_time": "30m",
                    "exp_samples": [{"labels": f"{{alertname='Shardline{name}'}}", "value": 1} for name in names],
                }
            ],
        }
        for trouble, names in TROUBLES
    ]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests}))
    promtool = installed("promtool", package="prometheus")
    subprocess.run([promtool, "test", "rules", tmp_path / "tests.yml"], check=True)
    subprocess.run([promtool, "check", "config", "--syntax-only", FOLDER / "prometheus.yml"], check=True)
