"""A real Ray cluster across network namespaces."""

import pytest

import namespaces
from serving import Server, command_of
from shardline import OperationError
from traffic import ask, fresh_answers, outlive


@pytest.mark.skipif(not namespaces.AVAILABLE, reason="needs root and iproute2")
def test_a_replica_spans_nodes_and_no_request_is_lost_with_a_node_or_its_link(long_model):
    def nodes(replica):
        return sorted(rank["node"] for rank in server.status()["replicas"][replica]["ranks"])

    with namespaces.Network() as network:
        network.join("a")
        network.join("b")
        flags = ["--ray-address", namespaces.HEAD, "--tp", 2, "--kv-cache-tokens", 1 << 15]
        with Server(long_model, *flags, env=network.env) as server:
            assert nodes(0) == [network.address("a"), network.address("b")]
            assert any("Supervisor" in command_of(pid) for pid in network.pids("head"))
            server.wait_for_log("Warning: it spans 2 nodes")
            version, logprobs, _ = ask(server)
            assert logprobs == fresh_answers(long_model, tp=2)[version][0]

            with pytest.raises(OperationError, match="did not have 2 free CPUs"):
                server.admin.scale(2, drain_seconds=1)
            scaling = server.admin.scale(2, wait=False)
            network.join("c", cores=2)
            server.admin.wait(scaling.id)
            assert nodes(1) == [network.address("c")] * 2

            outlive(server, lambda: network.cut("b"))
            server.wait_for_log("Replica r0 failed and will restart: rank ")
            outlive(server, lambda: network.kill("c"), streams=2)  # which leaves one core for both ranks
            assert nodes(0) == [network.address("a")] * 2
            assert "Traceback" not in server.log
