"""Each family on the GPU against transformers. The interpreter takes a few that have the others' features."""

import pytest
import torch
from transformers import CONFIG_MAPPING

import towers
from batches import make_batch
from replicas import LocalReplica, make_spec
from shardline_workers.speculation.controller import DraftController, Lengths
from tiny import FAMILIES, HYBRIDS, Oracle, write_model

ON_GPU = torch.cuda.is_available()
PROMPT = [(7 * i * i + 3) % 67 for i in range(300 if ON_GPU else 4)]
SIZES = {} if ON_GPU else {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 70}
SIZES |= {} if ON_GPU else {"hidden_size": 24, "intermediate_size": 24}
IN_FEW_LAYERS = {
    "qwen3": {"sliding_window": 3, "max_window_layers": 0},
    "smollm3": {"no_rope_layers": [0], "hidden_act": "gelu_pytorch_tanh"},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "glm_moe_dsa": {"num_hidden_layers": 3, "first_k_dense_replace": 3, "num_key_value_heads": 2, "index_topk": 3},
    "nemotron_h": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "mlp"]}
    | {"mamba_num_heads": 1, "n_groups": 1},
}
INTERPRETED = ["qwen3", "granitemoe", "smollm3", "olmo2", "nemotron_h", "glm_moe_dsa"]
WINDOWED = {
    "gemma4_text": {"num_hidden_layers": 3, "sliding_window": 2, "num_kv_shared_layers": 1, "top_k_experts": 1}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "num_global_key_value_heads": 1},
    "gpt_oss": {"num_hidden_layers": 2, "sliding_window": 2, "num_experts_per_tok": 2},
    "llama4_text": {"num_hidden_layers": 2, "attention_chunk_size": 2, "no_rope_layer_interval": 2, "floor_scale": 2},
}
LIMITS = {"max_running": 4, "step_tokens": 97}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


def write_family(folder, family):
    skip_if_unknown(family)
    return write_model(folder, family=family, **SIZES | ({} if ON_GPU else IN_FEW_LAYERS.get(family, {})))


def skip_if_unknown(family):
    if family not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the family")


def assert_matches(spec, oracle):
    """The tokens that it samples, in a padded graph, are scored by transformers."""
    prompts = [PROMPT, PROMPT[1:2], PROMPT[2:4]][: 3 if ON_GPU else 1]
    with LocalReplica(None, spec) as replica:
        asked = {"max_tokens": 30 if ON_GPU else 2, "score_prompt": True, "logprobs": 0}
        answers = [replica.submit(prompt, **asked) for prompt in prompts]
        replica.finish()
    for prompt, answer in zip(prompts, answers, strict=True):
        ours = [entry.chosen for entry in answer.prompt_logprobs + answer.logprobs]
        assert ours == pytest.approx(oracle.logprobs(prompt + answer.tokens), abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else INTERPRETED)
def test_a_family_matches_transformers(tmp_path, gpu, family):
    oracle = Oracle(write_family(tmp_path, family))
    for backend in ("auto", "reference"):  # the second serves older GPUs
        assert_matches(make_spec(tmp_path, gpu=gpu, backend=backend, **LIMITS), oracle)


@pytest.mark.parametrize("family", towers.FAMILIES if ON_GPU else ["qwen3_5"])
def test_so_does_a_family_that_takes_images(tmp_path, gpu, family):
    skip_if_unknown(family)
    small = {} if ON_GPU else IN_FEW_LAYERS["qwen3_5_text"] | {"num_attention_heads": 1, "num_key_value_heads": 1}
    oracle = towers.Oracle(towers.write_model(tmp_path, family, **small))
    parts = (30, towers.picture(90, 60), 40, towers.picture(50, 70), 5) if ON_GPU else (towers.picture(16, 16),)
    for backend in ("auto", "reference"):
        with towers.SeeingReplica(None, make_spec(tmp_path, gpu=gpu, backend=backend, **LIMITS)) as replica:
            prompt = replica.prompt(*parts)
            asked = {"max_tokens": 20 if ON_GPU else 2, "temperature": 0, "logit_bias": ((towers.IMAGE, -100.0),)}
            answer = replica.answer(prompt, logprobs=0, **asked)
        expected = oracle.logprobs(prompt, answer.tokens)[len(prompt.tokens) - 1 :]
        assert [entry.chosen for entry in answer.logprobs] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("family", [*HYBRIDS, "deepseek_v3", "deepseek_v32"] if ON_GPU else ["qwen3_5_text"])
def test_a_deterministic_answer_keeps_its_bits_in_chunks_and_from_the_cache_with_drafts(
    tmp_path, gpu, family, monkeypatch
):
    model, prompt = write_family(tmp_path, family), PROMPT if ON_GPU else PROMPT[:2]
    flags = {"gpu": gpu, "dtype": "bfloat16" if ON_GPU else "float32", "deterministic": True, "max_running": 4}
    asked = {"max_tokens": 30 if ON_GPU else 4, "seed": 1, "logprobs": 1}
    with LocalReplica(None, make_spec(model, enforce_eager=True, speculate="off", **flags)) as replica:
        alone = replica.answer(prompt, **asked)

    def every_draft(self, chances, most, drafting_seconds=0):
        return Lengths([min(len(own), most // len(chances)) for own in chances], 9)

    monkeypatch.setattr(DraftController, "lengths", every_draft)
    monkeypatch.setattr(DraftController, "is_open", lambda *_: True)
    monkeypatch.setattr(DraftController, "is_full", lambda *_: False)
    with LocalReplica(None, make_spec(model, step_tokens=37 if ON_GPU else 4, **flags)) as replica:
        if ON_GPU:
            replica.submit(prompt[5:60], max_tokens=50)
            assert replica.answer(prompt, **asked) == alone
        drafted = replica.answer(prompt, submitted={"prediction": alone.tokens}, **asked)
    assert drafted == alone and drafted.accepted and bool(drafted.cached_tokens) == ON_GPU


def assert_matches_over_two_tables(folder, gpu, family, changes, **flags):
    """A prefill past the window and then a decode, with the two pools' blocks apart. Returns the largest error."""
    skip_if_unknown(family)
    write_model(folder, family=family, **SIZES | changes)
    spec, tokens = make_spec(folder, gpu=gpu, max_running=1, step_tokens=3, **flags), PROMPT[:4]
    with LocalReplica(None, spec) as replica:
        caches = [(layer.spec.window, layer.cache.fill_(torch.nan)) for layer in replica.runners[0].layers.caches]
        logprobs = []
        for start, end in ((0, 3), (3, 4)):
            batch = make_batch([(start, end - start, [0])], tokens[start:end], range(end - start))
            batch = batch._replace(window_tables=batch.tables + 1 if spec.window else None)
            logprobs += replica.forward(batch).cpu().log_softmax(-1)
        for window, cache in caches if flags.get("backend") != "reference" else ():
            assert cache[:2].isnan().flatten(1).all(1).tolist() == [bool(window), not window]
    ours = [float(row[token]) for row, token in zip(logprobs, [*tokens[1:], 0], strict=True)]
    expected = Oracle(folder).logprobs([*tokens, 0], unseen=1)
    assert ours == pytest.approx(expected, abs=2e-4)
    return max(abs(a - b) for a, b in zip(ours, expected, strict=True))


@pytest.mark.parametrize("family", WINDOWED)
def test_sliding_and_full_layers_each_take_their_own_blocks(tmp_path, gpu, family):
    for backend in ("auto", "reference"):
        assert_matches_over_two_tables(tmp_path, gpu, family, WINDOWED[family], backend=backend)


def test_a_norm_of_all_heads_matches_when_ranks_copy_a_kv_head(tmp_path, gpu):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    write_model(tmp_path, family="olmo2", **SIZES | {"num_key_value_heads": 1})
    assert_matches(make_spec(tmp_path, gpu=gpu, tp=2, **LIMITS), Oracle(tmp_path))


if ON_GPU:

    @pytest.mark.parametrize("quantize", ["int4-32", "int8"])
    def test_quantized_experts_stay_close_to_the_reference_and_never_wait_for_the_gpu(tmp_path, gpu, quantize):
        write_model(tmp_path, family="qwen2_moe")
        flags = LIMITS | {"dtype": "float16", "quantize": quantize}
        with LocalReplica(None, make_spec(tmp_path, gpu=gpu, **flags)) as replica:
            torch.cuda.set_sync_debug_mode("error")  # waiting for an event, as the sampler does, is allowed
            try:
                answer = replica.answer(PROMPT, max_tokens=30, score_prompt=True, logprobs=0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        ours = torch.tensor([entry.chosen for entry in answer.prompt_logprobs + answer.logprobs])
        exact = torch.tensor(LocalReplica(tmp_path, backend="reference", **flags).score(PROMPT + answer.tokens))
        assert 0 < (ours - exact).abs().mean() < 0.006
