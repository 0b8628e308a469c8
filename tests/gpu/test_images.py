"""Small models with images on the GPU, against the reference back end on the CPU."""

import pytest
import torch
from msgspec.structs import replace

from replicas import make_spec
from towers import SeeingReplica, picture, write_model

ON_GPU = torch.cuda.is_available()
LIMITS = {"max_running": 4, "step_tokens": 24, "kv_cache_tokens": 512}
LIMITS |= {} if ON_GPU else {"backend": "reference"}  # Triton's interpreter takes half a minute

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "qwen2_5_vl", "gemma4", "idefics3"][: 5 if ON_GPU else 1])
def test_a_prompt_with_an_image_scores_as_on_the_cpu_also_after_sleep(tmp_path, gpu, family):
    spec = make_spec(write_model(tmp_path, family), gpu=gpu, **LIMITS)
    reference = SeeingReplica(None, replace(spec, weights=replace(spec.weights, device="cpu"), backend="reference"))
    prompt = reference.prompt(2, picture(24, 16), 2)
    expected = reference.answer(prompt, max_tokens=2, temperature=0, logprobs=0, score_prompt=True)
    with SeeingReplica(None, spec) as replica:
        replica.runners[0].stop()
        replica.runners[0].start()
        replica.restart()
        answer = replica.answer(prompt, max_tokens=2, temperature=0, logprobs=0, score_prompt=True)
    ours, theirs = ([each.chosen for each in one.prompt_logprobs + one.logprobs] for one in (answer, expected))
    assert ours == pytest.approx(theirs, abs=2e-3)  # cuDNN's convolution rounds to TF32
