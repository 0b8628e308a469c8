"""EXL2 files are held exactly. ExLlamaV2 needs a GPU, so they are written here, from the layout's description."""

import json
from itertools import accumulate

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from quantizing import PROMPT, SIZES, check_everywhere, check_held, check_scores, pack, with_tensors
from saving import Shards
from shardline_core.errors import SetupError
from tiny import Oracle, write_model

MIXTURES = {"q_proj": (3, 2), "k_proj": (4, 3), "v_proj": (6, 5), "o_proj": (5, 4), "lm_head": (8, 6)}


def exl2_module(outputs, inputs, widths):
    """The first 128 inputs are in groups of 32 at the first width, and the rest in groups of 128 at the second."""
    random, padded = torch.Generator().manual_seed(inputs + outputs + sum(widths)), outputs + -outputs % 32
    groups = [(widths[0], 32)] * 4 + [(widths[1], min(128, inputs - at)) for at in range(128, inputs, 128)]
    nibbles = torch.randint(16, (len(groups), padded), generator=random)
    most = torch.tensor([0.3 / 2**bits for bits, _ in groups]).half()
    words, weights = [], []
    for (bits, count), steps, largest in zip(groups, nibbles, most.float(), strict=True):
        codes = torch.randint(2**bits, (padded, count), generator=random)
        stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(1).numpy()
        words.append(torch.from_numpy(np.packbits(stream, 1, bitorder="little").view(np.int32)).T)
        weights.append((codes - 2 ** (bits - 1)) * ((steps + 1) ** 2 * largest / 256)[:, None])
    places, firsts = torch.randperm(inputs, generator=random), accumulate(map(len, words), initial=0)
    listed = torch.tensor([(bits, first) for (bits, _), first in zip(groups, firsts, strict=False)], dtype=torch.int16)
    own = {"q_weight": torch.cat(words), "q_groups": listed.flatten(), "q_invperm": places.int()}
    return own | {"q_scale": pack(nibbles, 4), "q_scale_max": most}, torch.cat(weights, 1)[:outputs, places]


def write_exl2(source, folder):
    tensors = load_file(source / "model.safetensors")
    weights = dict(tensors)
    for name in [name for name in weights if name.endswith(("_proj.weight", "lm_head.weight"))]:
        own, weights[name] = exl2_module(*tensors.pop(name).shape, MIXTURES.get(name.split(".")[-2], (4, 4)))
        tensors |= {name.replace("weight", last): each for last, each in own.items()}
    with_tensors(source, folder, tensors, quantization_config={"quant_method": "exl2", "bits": 4.25, "head_bits": 6})
    (folder / "model.safetensors").rename(folder / "output.safetensors")
    stale = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}  # the original's, copied along
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    return weights


def test_every_width_is_held_exactly(hub, tmp_path):
    source = write_model(tmp_path / "source", **SIZES | {"vocab_size": 301, "intermediate_size": 288})
    weights = write_exl2(source, hub.folder)
    assert check_everywhere(hub.folder, weights, tmp_path) == "exl2"
    check_held(Shards("team/model"), weights)
    check_scores(hub.folder, Oracle(with_tensors(source, tmp_path / "plain", weights)).logprobs(PROMPT))


@pytest.mark.parametrize(
    ("last", "message"), [("q_groups", "does not cut 256 inputs into groups"), ("q_invperm", "is not an order of its")]
)
def test_damaged_groups_or_order_are_named(plain, tmp_path, last, message):
    write_exl2(plain, tmp_path / "model")
    file = tmp_path / "model" / "output.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    tensors[f"lm_head.{last}"][:2] = 7
    save_file(tensors, file)
    with pytest.raises(SetupError, match=f"lm_head.{last} {message}"):
        Shards(tmp_path / "model")
