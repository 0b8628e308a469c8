"""Pipeline stages in a real server. tests/e2e/test_nodes.py puts them on several nodes."""

import pytest

from serving import Server, shardline, wait_until
from shardline import OperationError
from tiny import write_servable_model
from traffic import Reader, Traffic, ask, fresh_answers, short_of_memory

FLAGS = {"kv_cache_tokens": 1 << 17}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return write_servable_model(folder, family="lfm2", max_position_embeddings=1 << 17)


@pytest.fixture(scope="module")
def server(hybrid):
    with Server(hybrid, "--pp", 2, "--threads", 1, "--kv-cache-tokens", 1 << 17) as server:
        yield server


def layers(server):
    [replica] = server.status()["replicas"]
    return replica["tp"], replica["pp"], sorted((rank["stage"], *rank["layers"]) for rank in replica["ranks"])


def test_a_stream_keeps_its_bits_through_a_dead_stage_and_reshards(server):
    assert layers(server) == (1, 2, [(0, 0, 1), (1, 2, 2)])
    assert "Stage 0: layers 0 to 1, on " in server.log
    with Reader(server, 0) as reader:
        reader.first(10)
        server.ranks()[1].kill()
        wait_until(lambda: server.status()["failovers"])
        reader.first(len(reader) + 10)
        for pp in 3, 1:
            server.admin.reshard(pp=pp, in_flight="continue")
            assert server.status()["replicas"][0]["pp"] == pp
            disturbed = reader.first(len(reader) + 10)
    with Reader(server, 0) as reader:
        assert reader.first(len(disturbed[0])) == disturbed


def test_tp_and_pp_change_together_under_traffic_and_a_save_loads_at_any(server, hybrid, tmp_path):
    expected = fresh_answers(hybrid, **FLAGS) | fresh_answers(hybrid, tp=2, **FLAGS)
    expected |= fresh_answers(hybrid, tp=2, quantize="int8", **FLAGS)
    with Traffic(server) as traffic:
        done = shardline("admin", "reshard", 2, "--pp", 2, "--url", server.url, env=server.env)
        assert done.returncode == 0, done.stderr
        wait_until(lambda: layers(server) == (2, 2, [(0, 0, 1)] * 2 + [(1, 2, 2)] * 2))
        with short_of_memory(server):
            server.admin.quantize("int8")
        server.admin.save(str(tmp_path))
        with pytest.raises(OperationError, match="--pp 4 is too many stages"):
            server.admin.reshard(pp=4)
    assert all(expected[version][index] == own for version, each in traffic.answers.items() for index, own in each)
    version, logprobs, _ = ask(server)
    [saved] = fresh_answers(tmp_path, tp=2, pp=3, **FLAGS).values()
    assert logprobs == expected[version][0] == saved[0]
