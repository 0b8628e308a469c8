"""Small random models that embed or rerank, and a replica that pools."""

import json
from itertools import count

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from replicas import make_spec
from shardline_core.messages import Pool, Sampling, Submit
from shardline_workers.engine.engine import Engine
from shardline_workers.rank.local import LocalReplica
from tiny import SIZES, randomize, tiny_config

SHAPE = {name: size for name, size in SIZES.items() if name not in ("num_key_value_heads", "head_dim")}
SHAPE |= {"max_position_embeddings": 320, "pad_token_id": 1}
MODERNBERT = {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 22}
MODERNBERT |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
ENCODERS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": {"type_vocab_size": 1},
    "camembert": {"type_vocab_size": 1, "hidden_act": "relu"},
    "modernbert": MODERNBERT | {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True},
}


def write_pooling_model(folder, family="bert", kind=AutoModel, **changes):
    """Writes an encoder or a decoder with no files of sentence-transformers, and returns transformers' model."""
    changes = ({"num_labels": 1} if kind is AutoModelForSequenceClassification else {}) | changes
    if family in ENCODERS:
        config = AutoConfig.for_model(family, **SHAPE | ENCODERS[family] | changes)
    else:
        config = tiny_config(family, **changes)
    torch.manual_seed(0)
    model = randomize(kind.from_config(config)).eval()
    model.save_pretrained(folder)
    return model


def write_modules(folder, **modules):
    """Writes modules.json as old releases did. Each keyword names a module after the Transformer, with its config."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules.items(), 1):
        entries.append({"path": (path := f"{number}_{kind}"), "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps([{"idx": i, "name": str(i)} | e for i, e in enumerate(entries)]))


def prompts(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(3, SIZES["vocab_size"], length).tolist() for length in lengths]


class PoolingReplica(LocalReplica):
    def __init__(self, model, spec=None, **flags):
        super().__init__(spec or make_spec(model, **flags))
        self._ids = count()
        self.restart()

    def restart(self, spec=None):
        """With an empty cache. `spec` may lower the limits."""
        self.engine = Engine(spec or self.spec, self)

    def submit(self, prompt, pool=None, **fields):
        self.engine.handle(
            Submit(number := next(self._ids), prompt, Sampling(max_tokens=0), pool=pool or Pool(), **fields)
        )
        return number

    def outputs(self):
        found = []
        while not self.engine.idle:
            found += self.engine.step().outputs
        return sorted(found, key=lambda output: output.id)

    def pool(self, texts, pools=None, **pool):
        """Returns each prompt's vector, as [prompts, dimensions]."""
        for prompt, own in zip(texts, pools or [Pool(**pool)] * len(texts), strict=True):
            self.submit(prompt, own)
        outputs = self.outputs()
        assert [(output.finish, output.error) for output in outputs] == [("stop", None)] * len(texts)
        return np.array([np.frombuffer(output.vector, "<f4") for output in outputs])
