"""Small random heads for multi-token prediction under their makers' names, and an oracle for them.

The oracle follows vLLM's and SGLang's source. It has not been compared with a real checkpoint.
"""

import copy
import json
import re
import tempfile

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from drafting import draft_at_any_cost
from replicas import LocalReplica
from shardline_workers.engine import speculator
from shardline_workers.speculation.acceptance import Guess
from tiny import Oracle, randomize, tiny_config

QWEN = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden", "eh_proj": "mtp.fc"}
QWEN |= {"norm": "mtp.norm", "layers": "mtp.layers"}
NVIDIA = {part: f"mtp.layers.0.{part}" for part in ("enorm", "hnorm", "eh_proj")}
NVIDIA |= {"norm_f": "mtp.layers.1.final_layernorm", "layers": "mtp.layers"}
ATTENTION, SPARSE = {"layer_types": ["full_attention"]}, {"first_k_dense_replace": 0}
# What makes a model of each family hold just the layers of its head.
HEADS = {
    "qwen3_next": ATTENTION | {"mlp_only_layers": []},
    "qwen3_5_text": ATTENTION,
    "qwen3_5_moe_text": ATTENTION,
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2},
    "deepseek_v3": SPARSE,
    "deepseek_v32": SPARSE,
    "glm4_moe": SPARSE,
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "glm_moe_dsa": SPARSE,
}


class Head(torch.nn.Module):
    """Its layers and last norm are those of a short model of the family, which is given their input as embeddings."""

    def __init__(self, family, **changes):
        super().__init__()
        torch.manual_seed(1)
        config = tiny_config(family, **changes | {"num_hidden_layers": 1} | HEADS[family])
        self.family, self.short = family, AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        norm = self.short.base_model.get_submodule("norm_f" if family == "nemotron_h" else "norm")
        self.enorm, self.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
        self.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        randomize(self).eval()

    def forward(self, embeddings, states):
        merged = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], -1))
        return self.short.base_model(inputs_embeds=merged, use_cache=False).last_hidden_state

    def tensors(self, layers):
        """Names them for a model of so many layers."""
        with tempfile.TemporaryDirectory() as folder:
            self.short.save_pretrained(folder)
            own = {name: each.clone() for name, each in load_file(f"{folder}/model.safetensors").items()}
        own |= {name: each for name, each in self.state_dict().items() if not name.startswith("short.")}
        after = f"model.layers.{layers}"
        deepseek = {part: f"{after}.{part}" for part in ("enorm", "hnorm", "eh_proj", "embed_tokens")}
        deepseek |= {"norm": f"{after}.shared_head.norm", "lm_head": f"{after}.shared_head.head", "layers.0": after}
        names = QWEN if self.family.startswith("qwen") else NVIDIA if self.family == "nemotron_h" else deepseek
        parts = {name: re.fullmatch(rf"(?:model\.|backbone\.)?({'|'.join(names)})(\..*)", name) for name in own}
        return {names[part[1]] + part[2]: own[name] for name, part in parts.items() if part}

    def add_to(self, folder):
        config, file = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
        layers = config.get("num_hidden_layers")
        save_file({name: each.clone() for name, each in load_file(file).items()} | self.tensors(layers), file)
        return folder


class HeadOracle(Oracle):
    def __init__(self, model, head):
        super().__init__(model)
        self._head = head

    @torch.no_grad()
    def logits(self, tokens, drafts=()):
        """Gives the head's logits after the tokens, and after each draft. The model has not run the last token."""
        model, whole = self._model, torch.tensor([[*tokens, *drafts]])
        states, rows = model.base_model(whole[:, : len(tokens) - 1], use_cache=False).last_hidden_state, []
        for end in range(len(tokens), whole.shape[1] + 1):
            own = self._head(model.get_input_embeddings()(whole[:, 1:end]), states)[:, -1:]
            states = torch.cat([states, own], 1)
            rows.append(model.lm_head(own[0, 0]))
        return torch.stack(rows)


class Watched(LocalReplica):
    """Keeps the head's logits for one sequence at a time, in a list for each of the model's steps."""

    def __init__(self, model, **flags):
        self.rounds, self.rows = [[]], 0
        super().__init__(model, speculate="mtp", **flags)

    def forward(self, batch):
        logits = super().forward(batch)
        if batch.draft:
            self.rows += len(batch.tokens)
            self.rounds[-1] += [(int(batch.positions[-1]) + 2, row.cpu().clone()) for row in logits]
        elif self.rounds[-1]:
            self.rounds.append([])
        return logits

    def check(self, oracle, prompt, count, tolerance=3e-4):
        """Compares all of a greedy answer's drafts with the oracle's, and returns the answer."""
        self.rounds, self.rows = [[]], 0
        whole = prompt + (answer := self.answer(prompt, temperature=0, max_tokens=count)).tokens
        assert max(map(len, self.rounds)) > 1
        for drawn in filter(None, self.rounds):
            ours = torch.stack([row for _, row in drawn])
            expected = oracle.logits(whole[: drawn[0][0]], ours.argmax(1).tolist()[:-1])
            torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)
        return answer


def draft_with_the_head_alone(monkeypatch):
    draft_at_any_cost(monkeypatch)
    monkeypatch.setattr(speculator, "guess_from", lambda *_: Guess())
