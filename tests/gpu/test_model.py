"""A whole small model on the GPU, against the reference back end on the CPU."""

import dataclasses
import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from forms import same
from replicas import LocalReplica, make_spec
from shardline_core.errors import SetupError
from shardline_kernels.cuda.kernels.batch import MIN_SPLIT
from shardline_kernels.gpu import count_gpus
from shardline_kernels.ops import Batch
from shardline_workers.engine.model_runner import Runner
from tiny import write_model

ON_GPU = torch.cuda.is_available()
SIZES = {"num_hidden_layers": 4 if ON_GPU else 1, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 40}
SIZES |= {"intermediate_size": 72, "attention_bias": True}
LIMITS = {"max_running": 4, "step_tokens": 24, "kv_cache_tokens": 256}
LENGTH = 40 if ON_GPU else 3
PROMPT = [(7 * i * i + 3) % 301 for i in range(19)]
REQUESTS = [  # three, so that a decode step pads its bucket
    (PROMPT[:15], {"temperature": 0, "logprobs": 2, "repetition_penalty": 1.5}),
    (PROMPT[3:6], {"seed": 1, "top_k": 20, "top_p": 0.8, "frequency_penalty": 2.0, "logprobs": 0}),
    (PROMPT[6:16], {"seed": 2, "score_prompt": True, "logprobs": 1, "logit_bias": ((9, 3.0),)}),
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **SIZES)


def reference_for(spec):
    weights = replace(spec.weights, device="cpu", tp=1, pp=1)
    return LocalReplica(None, replace(spec, weights=weights, backend="reference"))


def run_requests(replica):
    answers = [replica.submit(prompt, max_tokens=LENGTH, **sampling) for prompt, sampling in REQUESTS]
    replica.finish()
    return answers


def assert_same(answers, expected):
    for ours, theirs in zip(answers, expected, strict=True):
        assert (ours.tokens, ours.finish) == (theirs.tokens, "length")
        for a, b in zip(ours.prompt_logprobs + ours.logprobs, theirs.prompt_logprobs + theirs.logprobs, strict=True):
            assert a.chosen == pytest.approx(b.chosen, abs=1e-4)
            assert dict(a.top) == pytest.approx(dict(b.top), abs=1e-4)


@pytest.mark.parametrize("flags", [{}, {"enforce_eager": True}, {"backend": "reference"}], ids=str)
def test_it_generates_the_references_tokens(model, gpu, flags):
    with LocalReplica(None, spec := make_spec(model, gpu=gpu, **LIMITS | flags)) as replica:
        assert_same(run_requests(replica), run_requests(reference_for(spec)))


def test_so_does_a_context_whose_keys_are_split_inside_a_graph(model, gpu):
    prompt = [(5 * i * i + 1) % 301 for i in range(900 if ON_GPU else MIN_SPLIT)]
    with LocalReplica(None, spec := make_spec(model, gpu=gpu, max_running=2, step_tokens=300)) as replica:
        ours, theirs = (each.answer(prompt, max_tokens=LENGTH, logprobs=2) for each in (replica, reference_for(spec)))
    assert_same([ours], [theirs])


@pytest.mark.whole_gpu
def test_so_do_as_many_ranks_as_there_are_gpus(model, gpu):
    if count_gpus() < 2:
        pytest.skip("this machine has one GPU")
    with LocalReplica(None, spec := make_spec(model, gpu=gpu, tp=count_gpus(), **LIMITS)) as replica:
        assert_same(run_requests(replica), run_requests(reference_for(spec)))


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"dtype": "bfloat16", "quantize": "int4-32"}, 0.03),
        ({"dtype": "float16", "quantize": "fp8"}, 0.004),
        ({"dtype": "float16", "quantize": "int8", "backend": "reference"}, 0.004),
        *[({"dtype": "bfloat16"}, 0.03), ({"dtype": "bfloat16", "quantize": "int8"}, 0.03)] * ON_GPU,
    ],
    ids=str,
)
def test_narrow_activations_stay_close_to_the_reference_on_the_same_weights(model, gpu, flags, error):
    with LocalReplica(None, spec := make_spec(model, gpu=gpu, **LIMITS | flags)) as replica:
        ours, exact = (torch.tensor(each.score(PROMPT[:9])) for each in (replica, reference_for(spec)))
    assert 0 < (ours - exact).abs().mean() < error * SIZES["num_hidden_layers"] ** 0.5


def test_a_deterministic_answer_has_the_same_bits_in_a_graph_or_not_and_in_any_company(model, gpu):
    flags = LIMITS | {"dtype": "bfloat16", "deterministic": True}
    with LocalReplica(None, make_spec(model, gpu=gpu, **flags)) as replica:
        crowded = run_requests(replica)[0]
    with LocalReplica(None, make_spec(model, gpu=gpu, **flags | {"enforce_eager": True, "step_tokens": 8})) as replica:
        assert replica.answer(REQUESTS[0][0], max_tokens=LENGTH, **REQUESTS[0][1]) == crowded


def test_a_step_is_launched_before_the_last_is_awaited_and_nothing_else_waits(model, gpu, monkeypatch):
    with LocalReplica(None, make_spec(model, gpu=gpu, **LIMITS)) as replica:
        device, events = replica.runners[0]._offloader.device, []

        def download(tensors, queue=device.download):
            step, wait = sum(event == "launch" for event, _ in events), queue(tensors)
            events.append(("launch", step))

            def allowed_wait():
                events.append(("wait", step))
                forbid_waits("default")
                arrays = wait()
                forbid_waits("error")
                return arrays

            return allowed_wait

        forbid_waits = torch.cuda.set_sync_debug_mode if ON_GPU else str
        monkeypatch.setattr(device, "download", download)
        forbid_waits("error")
        try:
            replica.answer(PROMPT[:3], max_tokens=2, **REQUESTS[1][1])
        finally:
            forbid_waits("default")
    assert events == [("launch", 0), ("launch", 1), ("wait", 0), ("wait", 1)]


@pytest.mark.whole_gpu
def test_a_runner_holds_the_gpu_only_while_started_and_is_freed_without_the_collector(model, gpu):
    spec = make_spec(model, gpu=gpu, **LIMITS | {"kv_cache_tokens": None})
    held = torch.cuda.memory_allocated if ON_GPU else int
    gc.collect()
    before = held()
    with ThreadPoolExecutor(1) as pool:
        runner = pool.submit(Runner, spec, staged=True).result()
    runner.stop()
    assert held() == before
    packed, _ = runner.backend.unpack(runner.layers.linears[0].matrix)

    logits = []
    for _ in range(2):
        runner.start()
        budget, caches = runner.budget, [layer.cache for layer in runner.layers.caches]
        assert budget.kv_bytes == sum(cache.nbytes for cache in caches)
        assert budget.kv_bytes == runner.spec.kv_cache_tokens * spec.weights.kv_bytes_per_token
        assert budget.weight_bytes + budget.kv_bytes + budget.workspace_bytes <= 0.9 * budget.total_bytes + 1
        unpacked, _ = runner.backend.unpack(runner.layers.linears[0].matrix)
        assert torch.equal(unpacked, packed)
        logits.append(runner.forward(Batch.alone([5])).to("cpu", copy=True))
        cache = weakref.ref(caches.pop())
        del caches
        runner.stop()
        assert cache() is None
        assert held() <= before
    assert torch.equal(*logits)

    gc.disable()
    try:
        runner.start()
        runner.close()
        watched = [weakref.ref(each) for each in (runner, runner.backend, runner.layers.linears[0].matrix)]
        del runner
        assert [each() for each in watched] == [None] * 3
        assert held() <= before
    finally:
        gc.enable()


def test_a_cache_that_was_estimated_to_fit_and_does_not_is_refused_with_what_would(model, gpu):
    roomy = dataclasses.replace(gpu, total_bytes=1 << 50, free_bytes=1 << 50)
    runner = Runner(make_spec(model, gpu=roomy, **LIMITS | {"kv_cache_tokens": 2**31 - 1}))
    with pytest.raises(SetupError, match=r"--kv-cache-tokens 2147483647 does not fit.* room for \d+ tokens"):
        runner.start()
    runner.close()


def test_a_context_that_nobody_asked_for_shrinks_to_the_measured_cache_and_no_sequence_outgrows_it(tmp_path, gpu):
    model = write_model(tmp_path, **SIZES | {"max_position_embeddings": 4096})
    spec = make_spec(model, gpu=gpu, **LIMITS | {"kv_cache_tokens": None})
    assert spec.max_model_len == 4096
    with (
        mock.patch("shardline_workers.engine.model_runner.kv_room", return_value=(1024, 0)),
        LocalReplica(None, spec) as replica,
    ):
        assert (replica.spec.max_model_len, replica.spec.kv_cache_tokens) == (1024, 1024)
        # Its router admitted these for a replica with more room.
        replica.forward = lambda batch: logits[: len(batch.logit_rows)]  # the interpreter would be slow
        logits = torch.zeros(4, 301, device=replica.runners[0].layers.caches[0].cache.device)
        replica.restart(replace(replica.spec, step_tokens=1024))
        cut, refused = (replica.answer([1] * length, max_tokens=3000) for length in (1022, 1024))
    assert (len(cut.tokens), cut.finish) == (2, "length")
    assert (refused.finish, refused.error) == ("error", "its replica has room for a context of only 1024 tokens")


@pytest.mark.parametrize("flags", [{}, {"quantize": "int8"}, {"backend": "reference"}], ids=str)
@pytest.mark.parametrize("staged", [False, True])
def test_a_layers_experts_take_two_allocations_and_keep_their_weights(tmp_path, gpu, flags, staged):
    spec = make_spec(write_model(tmp_path, family="qwen3_moe"), gpu=gpu, dtype="float16", **LIMITS | flags)
    runner = Runner(spec, staged=staged)
    expected = [runner.backend.unpack(linear.matrix)[0] for stack in runner.layers.stacks for linear in stack]
    for _ in range(2):
        runner._offloader.enter()
        for stack in runner.layers.stacks:
            storages = set()
            for linear in stack:
                linear.matrix.replace_tensors(
                    lambda x, found=storages: (found.add(x.untyped_storage().data_ptr()), x)[1]
                )
            assert (len(stack), len(storages)) == (spec.weights.architecture.layer_specs[-1].feed_forward.count, 1)
        held = [runner.backend.unpack(linear.matrix)[0] for stack in runner.layers.stacks for linear in stack]
        assert len(runner.layers.stacks) == 2 and all(map(same, held, expected))
        runner.stop()
    runner.close()


def test_weights_that_give_no_finite_logits_fail_the_start(tmp_path, gpu):
    file = write_model(tmp_path, **SIZES) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.norm.weight"][3] = math.nan
    save_file(tensors, file)
    for place in (gpu, None):
        runner = Runner(make_spec(tmp_path, gpu=place, **LIMITS))
        with pytest.raises(SetupError, match="not finite"):
            runner.start()
        runner.stop()
