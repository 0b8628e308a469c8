"""Small models that embed or rerank on the GPU, against the CPU."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from encoders import PoolingReplica, prompts, write_pooling_model

ON_GPU = torch.cuda.is_available()
LIMITS = {"max_running": 2, "step_tokens": 16, "max_model_len": 24, "kv_cache_tokens": 64}
SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 40}
MODELS = [
    ("bert", AutoModelForSequenceClassification, "cuda", {"num_hidden_layers": 1}),
    ("modernbert", AutoModel, "cuda", {"num_hidden_layers": 2, "local_attention": 6}),
    ("modernbert", AutoModel, "reference", {"local_attention": 6}),
    ("qwen3", AutoModel, "cuda" if ON_GPU else "reference", {"num_key_value_heads": 1}),
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities


@pytest.mark.parametrize(("family", "kind", "backend", "sizes"), MODELS)
def test_vectors_and_scores_are_those_of_the_cpu(tmp_path, gpu, family, kind, backend, sizes):
    write_pooling_model(tmp_path, family, kind, **SMALL | sizes)
    texts = prompts(5, 22, 9)  # a short one counts as decodes, and a long one outgrows the step
    with PoolingReplica(tmp_path, **LIMITS) as replica:
        expected = replica.pool(texts, second=3)
    with PoolingReplica(tmp_path, gpu=gpu, backend=backend, **LIMITS) as replica:
        np.testing.assert_allclose(replica.pool(texts, second=3), expected, rtol=0, atol=2e-3 if ON_GPU else 1e-4)
