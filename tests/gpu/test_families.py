"""Each family on the GPU against transformers. The interpreter takes four that have all of the others' features."""

import pytest
import torch

from batches import make_batch
from replicas import LocalReplica, make_spec
from tiny import FAMILIES, Oracle, write_model

ON_GPU = torch.cuda.is_available()
PROMPT = [(7 * i * i + 3) % 67 for i in range(300 if ON_GPU else 4)]
SIZES = {} if ON_GPU else {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 70}
SIZES |= {} if ON_GPU else {"hidden_size": 24, "intermediate_size": 24}
IN_ONE_LAYER = {
    "qwen3": {"sliding_window": 3, "max_window_layers": 0},
    "smollm3": {"no_rope_layers": [0], "hidden_act": "gelu_pytorch_tanh"},
}
WINDOWED = {
    "gemma4_text": {"num_hidden_layers": 3, "sliding_window": 2, "num_kv_shared_layers": 1, "top_k_experts": 1}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "num_global_key_value_heads": 1},
    "gpt_oss": {"num_hidden_layers": 2, "sliding_window": 2, "num_experts_per_tok": 2},
    "llama4_text": {"num_hidden_layers": 2, "attention_chunk_size": 2, "no_rope_layer_interval": 2, "floor_scale": 2},
}
LIMITS = {"max_running": 4, "step_tokens": 97}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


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


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["qwen3", "granitemoe", "smollm3", "olmo2"])
def test_a_family_matches_transformers(tmp_path, gpu, family):
    write_model(tmp_path, family=family, **SIZES | ({} if ON_GPU else IN_ONE_LAYER.get(family, {})))
    oracle = Oracle(tmp_path)
    for backend in ("auto", "reference"):  # the second serves older GPUs
        assert_matches(make_spec(tmp_path, gpu=gpu, backend=backend, **LIMITS), oracle)


def assert_matches_over_two_tables(folder, gpu, family, changes, **flags):
    """A prefill past the window and then a decode, with the two pools' blocks apart. Returns the largest error."""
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
