"""Four layers at Llama-3-8B's width against transformers, through every kind of step. Stand-ins take a toy's width."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.shapes import LLAMA_3_8B, TOY, config_of
from replicas import LocalReplica, make_spec
from shardline_kernels.quantized import FP8

ON_GPU = torch.cuda.is_available()
SHAPE = LLAMA_3_8B | {"num_hidden_layers": 4, "vocab_size": 16_384} if ON_GPU else TOY
# They arrive one after another: a step that runs op by op with SDPA, then large and small mixed graphs, then decodes.
LENGTHS, ANSWER = ((1700, 600, 40), 40) if ON_GPU else ((9, 5), 3)
LIMITS = {
    "max_running": 4,
    "step_tokens": 2048 if ON_GPU else 16,
    "kv_cache_tokens": 4096,
    "threads": 8 if ON_GPU else 1,
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@torch.no_grad()
def score(model, texts):
    tokens = [torch.tensor(text, device=model.device) for text in texts]
    tables = [model(each[None], use_cache=False).logits[0, :-1].float().log_softmax(-1) for each in tokens]
    return torch.cat([table.gather(1, each[1:, None])[:, 0] for table, each in zip(tables, tokens, strict=True)]).cpu()


@torch.no_grad()
def round_to_fp8(model):
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.abs().amax(1, keepdim=True) / 448
            layer.weight.copy_((layer.weight / scales).to(FP8).float() * scales)


def assert_as_close_as_transformers(folder, gpu, shape, quantize, record_property, lengths=LENGTHS):
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = AutoModelForCausalLM.from_config(config_of(shape)).eval()
    model.save_pretrained(folder)
    prompts = [torch.randint(shape["vocab_size"], (length,)).tolist() for length in lengths]

    spec, answers = make_spec(folder, gpu=gpu, quantize=quantize, **LIMITS), []
    with LocalReplica(None, spec) as replica:
        for prompt in prompts:
            # A step scores at most 128 tokens of a prompt, so the long ones are judged by their answers.
            answers.append(replica.submit(prompt, max_tokens=ANSWER, score_prompt=prompt is prompts[-1], logprobs=0))
            replica.step()
        replica.finish()
    texts = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
    ours = torch.tensor([entry.chosen for answer in answers for entry in answer.prompt_logprobs + answer.logprobs])
    scored = torch.cat(
        [
            torch.arange(1, len(text)) >= len(text) - len(answer.prompt_logprobs + answer.logprobs)
            for text, answer in zip(texts, answers, strict=True)
        ]
    )

    narrow = score(model, texts)[scored]
    exact = score(model.float(), texts)[scored]
    allowed = (narrow - exact).abs().mean()
    if quantize == "fp8":  # its activations may be rounded too, and its embedding and head are in int8
        round_to_fp8(model)
        allowed += (score(model, texts)[scored] - exact).abs().mean()
    error = (ours - exact).abs().mean()
    record_property("error", float(error))
    record_property("transformers_error", float(allowed))
    assert 0 < error < 2.5 * allowed


@pytest.mark.parametrize("quantize", ["none", "fp8"])
def test_its_error_is_near_what_the_same_precision_costs_transformers(tmp_path, gpu, quantize, record_property):
    assert_as_close_as_transformers(tmp_path, gpu, SHAPE, quantize, record_property)
