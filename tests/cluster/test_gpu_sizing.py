"""What is decided, and refused, before a model is put on GPUs."""

import dataclasses

import pytest
from transformers import LlamaConfig

from benchmarks.gpu.shapes import LLAMA_3_8B
from replicas import make_spec
from shardline_cluster.sizing.nodes import GIB, Node, share_nodes
from shardline_core.errors import SetupError
from shardline_kernels.gpu import Gpu, holds_code, visible_index
from shardline_workers.engine.spec import fit_to_room, graph_sizes, kv_room, mixed_graph_sizes
from tiny import tiny_config, write_servable_model


def card(name, capability, gib):
    return Gpu(name, capability, gib * GIB, gib * GIB - GIB // 2)


H100, A10, V100 = card("H100", (9, 0), 80), card("A10", (8, 6), 24), card("V100", (7, 0), 32)
LLAMA_3_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    LlamaConfig(**LLAMA_3_8B).save_pretrained(folder := tmp_path_factory.mktemp("config"))
    return lambda gpu, **flags: make_spec(folder, gpu=gpu, load_format="dummy", **{"kv_cache_tokens": None} | flags)


def test_gpus_are_taken_if_there_are_any_and_each_rank_gets_what_the_poorest_offers():
    nodes = [Node(64, 64 * GIB, (H100, H100)), Node(3, 48 * GIB, (A10,)), Node(1, GIB)]
    share = share_nodes(nodes, 1, 3, None, "auto")
    assert (share.gpu, share.cores, share.threads, share.replica_memory_bytes) == (A10, 3, 3, 96 * GIB)
    assert share_nodes(nodes[:1], 1, 1, None, "cuda").cores == 8
    assert share_nodes(nodes, 1, 3, None, "cpu").gpu is share_nodes(nodes[2:], 1, 1, None, "auto").gpu is None


@pytest.mark.parametrize(
    ("gpus", "replicas", "tp", "message"),
    [
        (0, 1, 1, "--device cuda needs a GPU, and none is free"),
        (3, 1, 4, "--tp 4 needs 4 GPUs; the cluster has 3 free. Use --tp 3."),
        (5, 3, 2, "needs 6 GPUs; the cluster has 5 free. Use --replicas 2."),
        (1, 2, 2, "Use --replicas 1 --tp 1."),
    ],
)
def test_too_few_gpus_are_refused(gpus, replicas, tp, message):
    with pytest.raises(SetupError, match=message):
        share_nodes([Node(8, GIB, (H100,) * gpus)], replicas, tp, None, "cuda")


def test_a_gpu_has_its_own_defaults_and_its_cache_is_measured_unless_asked_for(plan):
    spec = plan(H100)
    assert (spec.backend, spec.max_running, spec.step_tokens, spec.max_model_len) == ("cuda", 256, 4096, 8192)
    assert (spec.weights.cache_dtype, spec.measure_kv) == ("bfloat16", True)
    assert 50 * GIB < spec.kv_cache_tokens * spec.weights.kv_bytes_per_token < 72 * GIB - spec.weights.estimated_bytes
    asked = plan(H100, kv_cache_tokens=5000, max_running=20)
    assert (asked.measure_kv, asked.max_model_len, graph_sizes(asked)) == (False, 5000, (1, 2, 4, 8, 16, 20))
    assert (mixed_graph_sizes(spec)[-1], mixed_graph_sizes(plan(H100, step_tokens=40))) == (1024, (8, 16, 32, 40))
    assert graph_sizes(eager := plan(H100, enforce_eager=True)) == mixed_graph_sizes(eager) == ()


def test_the_measured_cache_leaves_the_unused_share_free(plan):
    spec = plan(H100, gpu_memory_utilization=0.75, max_model_len=8192)
    room, reserved = kv_room(spec, 60 * GIB, 80 * GIB, 1 << 17)
    assert fit_to_room(spec, room).kv_cache_tokens << 17 == 40 * GIB - reserved
    with pytest.raises(SetupError, match=r"--max-model-len 8192 does not fit.* room for 0 tokens"):
        fit_to_room(spec, kv_room(spec, 20 * GIB, 80 * GIB, 1 << 17)[0])


def test_a_context_that_nobody_asked_for_shrinks_to_the_measured_room(plan):
    spec = plan(H100)
    assert [fit_to_room(spec, room).max_model_len for room in (100_000, 8192, 5008, 1024)] == [8192, 8192, 5008, 1024]
    with pytest.raises(SetupError, match=r"^A context of even 1024 tokens does not fit.* room for 1008") as refusal:
        fit_to_room(spec, 1008)
    assert "--max-model-len" not in str(refusal.value)
    with pytest.raises(SetupError, match=r"^--max-model-len 8192 does not fit"):
        fit_to_room(plan(H100, max_model_len=8192), 5008)
    with pytest.raises(SetupError, match=r"^--kv-cache-tokens 6000 does not fit"):
        fit_to_room(plan(H100, kv_cache_tokens=6000), 5008)


@pytest.mark.parametrize(
    ("gpu", "flags", "remedies"),
    [
        (card("A4000", (8, 6), 16), {}, [{"tp": 2}, {"quantize": "int8"}]),
        (H100, {"hf_overrides": LLAMA_3_70B}, [{"tp": 2}, {"quantize": "int4-32"}]),
        (A10, {"hf_overrides": LLAMA_3_70B}, [{"tp": 8}, {"tp": 3, "quantize": "int4-32"}]),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_what_would(plan, gpu, flags, remedies):
    advice = " or ".join(" ".join(f"--{flag} {value}" for flag, value in each.items()) for each in remedies)
    with pytest.raises(SetupError, match=f"The {gpu.name} has .* It fits with {advice}.$"):
        plan(gpu, **flags)
    for remedy in remedies:
        assert plan(gpu, **flags | remedy).max_model_len >= 1024


@pytest.mark.parametrize(
    ("gpu", "flags", "message"),
    [
        (A10, {"kv_cache_tokens": 10**6}, r"It fits with --kv-cache-tokens \d+ or --tp 8"),
        (card("toy", (8, 0), 1), {}, "a smaller model or a larger GPU"),
        (V100, {"dtype": "bfloat16"}, "V100 has compute capability 7.0, and --dtype bfloat16 needs 8.0"),
        (V100, {"backend": "cuda"}, "--backend cuda needs 8.0"),
        (V100, {"deterministic": True}, "--deterministic needs the cuda back end"),
        (dataclasses.replace(V100, runs_torch=False), {}, "the installed torch has no code for it"),
        (H100, {"backend": "cpu-avx2"}, "Add --device cpu"),
        (None, {"backend": "cuda"}, "--backend cuda needs a GPU"),
        (None, {"quantize": "fp8wo"}, "--quantize fp8 needs a GPU"),
    ],
)
def test_what_the_device_cannot_do_is_refused(plan, gpu, flags, message):
    with pytest.raises(SetupError, match=message):
        plan(gpu, **flags)


def test_an_old_gpu_is_served_by_the_reference_in_float16_with_a_notice(plan, caplog):
    spec = plan(V100)
    assert (spec.backend, spec.weights.dtype, spec.weights.device) == ("reference", "float16", "cuda")
    assert "V100 has compute capability 7.0" in caplog.text


def test_gemma_is_never_served_in_float16_on_a_gpu(tmp_path):
    tiny_config("gemma3_text", dtype="float16").save_pretrained(tmp_path)
    dtypes = [make_spec(tmp_path, gpu=gpu, load_format="dummy").weights.dtype for gpu in (None, H100, V100)]
    assert dtypes == ["float16", "bfloat16", "float32"]
    with pytest.raises(SetupError, match="activations overflow --dtype float16"):
        make_spec(tmp_path, gpu=H100, load_format="dummy", dtype="float16")


def test_auto_on_a_gpu_widens_only_the_most_harmed_matrices(tmp_path):
    wider = make_spec(write_servable_model(tmp_path), gpu=H100, quantize="auto").weights.scheme.wider
    assert 0 < len(wider) < 8


def test_a_ray_id_is_mapped_through_the_visible_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_index("3") == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3,GPU-ab12")
    assert [visible_index(name) for name in ("5", "3", "GPU-ab12")] == [0, 1, 2]
    with pytest.raises(ValueError, match="GPU 0, which is not in"):
        visible_index("0")


def test_torch_runs_on_a_gpu_that_it_has_machine_code_or_older_ptx_for():
    built = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]
    found = [holds_code(built, capability) for capability in [(7, 0), (7, 5), (8, 9), (11, 0), (13, 0)]]
    assert found == [False, True, True, False, True]


def test_positions_that_the_context_does_not_reach_take_no_memory(plan):
    short, long = (
        plan(A10, max_model_len=4096, hf_overrides={"max_position_embeddings": most}) for most in (8192, 10 << 20)
    )
    assert long.kv_cache_tokens == short.kv_cache_tokens


def test_prefill_replicas_take_gpus_too_and_the_refusal_names_their_flag():
    nodes = [Node(8, 4 * GIB, (H100,) * 4)]
    assert share_nodes(nodes, 1, 2, None, "cuda", prefill=1).cores == 2
    with pytest.raises(SetupError, match="--replicas 2 and --prefill-replicas 1 at --tp 2 need 6 GPUs"):
        share_nodes(nodes, 2, 2, None, "cuda", prefill=1)
