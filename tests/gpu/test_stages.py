"""Pipeline stages on the GPU. They need no NCCL, so one GPU can hold two of them."""

from contextlib import ExitStack, closing
from unittest import mock

import pytest

from replicas import LocalReplica, make_spec
from shardline_kernels.gpu import count_gpus
from shardline_kernels.ops import Batch
from shardline_workers.engine.model_runner import Runner
from shardline_workers.rank.rendezvous import connect_to_stage, listen_to_stage
from tests.gpu.test_model import LIMITS, ON_GPU, PROMPT, SIZES, assert_same, reference_for, run_requests
from tiny import write_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **SIZES | {"num_hidden_layers": 4 if ON_GPU else 2})


def test_two_stages_have_the_deterministic_bits_of_one_in_a_graph_or_not(model, gpu):
    flags = LIMITS | {"gpu": gpu, "dtype": "bfloat16", "deterministic": True, "step_tokens": 8}
    with ExitStack() as stack:
        whole = stack.enter_context(closing(Runner(make_spec(model, **flags))))
        last, first = (stack.enter_context(closing(Runner(make_spec(model, pp=2, **flags), stage=n))) for n in (1, 0))
        for runner in whole, first, last:
            with mock.patch.object(runner, "links", None):  # so that they start one after the other
                runner.start()
        connect_to_stage(first, [listen_to_stage(last, "127.0.0.1")])
        batches = [Batch.alone(PROMPT[:length]) for length in (3, 11, 1)]  # padded, too long for a graph, and exact
        for batch in batches:
            first.step(batch)
        for batch in batches:
            assert last.step(batch).cpu().equal(whole.step(batch).cpu())


@pytest.mark.whole_gpu
def test_stages_on_two_gpus_generate_the_references_tokens(model, gpu):
    if count_gpus() < 2:
        pytest.skip("this machine has one GPU")
    with LocalReplica(None, spec := make_spec(model, gpu=gpu, pp=2, **LIMITS)) as replica:
        assert_same(run_requests(replica), run_requests(reference_for(spec)))
