"""Small random models that take images, prompts with pictures in them, and transformers' own answers."""

import copy
import io
import json
import re
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from replicas import LocalReplica
from shardline_core.messages import PromptImage, Sampling, Submit
from tiny import TOKENS, randomize, tiny_config

IMAGE, VIDEO, START, END = 297, 298, 299, 300
TEXT_TOKENS = 290  # the ids below it stand for nothing else

QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
QWEN_TOKENS |= {"vision_end_token_id": END}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
QWEN3_TOWER = QWEN_TOWER | {"hidden_size": 24, "intermediate_size": 530, "out_hidden_size": 72}
QWEN25_TOWER = QWEN3_TOWER | {"window_size": 32, "fullatt_block_indexes": [1]}
QWEN3_TOWER |= {"num_position_embeddings": 49}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 256, "max_pixels": 9000}
SIGLIP = {"hidden_size": 24, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 72, "patch_size": 4, "initializer_range": 0.1}
GEMMA3 = {"image_token_index": IMAGE, "mm_tokens_per_image": 36, "vision_config": SIGLIP}
GEMMA3_PIXELS = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 72, "width": 72}}
GEMMA4_TOWER = {key: value for key, value in SIGLIP.items() if key != "image_size"} | {"position_embedding_size": 220}
GEMMA4_TOWER |= {"num_key_value_heads": 1, "head_dim": 16, "use_clipped_linears": True, "standardize": True}
GEMMA4 = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_config": GEMMA4_TOWER}
GEMMA4_PIXELS = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}
SMOL = {"image_token_id": IMAGE, "scale_factor": 3, "vision_config": SIGLIP | {"image_size": 36}, "pad_token_id": 0}
SMOL_PIXELS = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 36}}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}


class Family(NamedTuple):
    text: str
    config: dict
    pixels: dict
    text_changes: tuple = ()


def qwen(text, tower, **changes):
    return Family(text, QWEN_TOKENS | {"vision_config": tower}, QWEN_PIXELS, tuple(changes.items()))


FAMILIES = {
    "qwen2_vl": qwen("qwen2_vl_text", QWEN_TOWER | {"embed_dim": 24, "hidden_size": 72}),
    "qwen2_5_vl": qwen("qwen2_5_vl_text", QWEN25_TOWER),
    "qwen3_vl": qwen("qwen3_vl_text", DEEPSTACK),
    "qwen3_vl_moe": qwen("qwen3_vl_moe_text", DEEPSTACK, num_hidden_layers=3),
    "qwen3_5": qwen("qwen3_5_text", QWEN3_TOWER, rope_parameters=SECTIONS),
    "qwen3_5_moe": qwen("qwen3_5_moe_text", QWEN3_TOWER, rope_parameters=SECTIONS),
    "gemma3": Family("gemma3_text", GEMMA3, GEMMA3_PIXELS, (("final_logit_softcapping", None),)),
    "gemma4": Family("gemma4_text", GEMMA4, GEMMA4_PIXELS, (("use_bidirectional_attention", "vision"),)),
    "idefics3": Family("llama", SMOL, SMOL_PIXELS | {"image_processor_type": "Idefics3ImageProcessor"}),
    "smolvlm": Family("llama", SMOL, SMOL_PIXELS | {"image_processor_type": "SmolVLMImageProcessor"}),
}


def write_model(folder, family, original_format=True, tower=(), **text_changes):
    own = copy.deepcopy(FAMILIES[family])
    own.config["vision_config"].update(tower)
    text = tiny_config(own.text, **TOKENS | dict(own.text_changes) | text_changes).to_dict()
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, **own.config)
    model = randomize(AutoModelForImageTextToText.from_config(config))
    for name, tensor in model.state_dict().items():  # Gemma's start as constants or with no limits
        if name.endswith(("projection_weight", "embedding_table")):
            tensor.normal_(std=0.2)
        elif name.endswith(("put_min", "put_max")):
            tensor.fill_(-1.5 if name.endswith("min") else 1.5)
    model.save_pretrained(folder, save_original_format=original_format)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(own.pixels))
    return Path(folder)


def picture(width, height, seed=0):
    """A PNG file of coloured blocks."""
    blocks = np.random.default_rng([width, height, seed]).integers(0, 256, (7, 9, 3), dtype=np.uint8)
    Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Prompt(NamedTuple):
    tokens: list
    images: tuple


def make_prompt(rule, *parts):
    """Each part is an image file, or a number of text tokens. It spells each image's placeholder as a router would."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += [3 + (7 * i * i + 3) % (TEXT_TOKENS - 3) for i in range(len(tokens), len(tokens) + part)]
            continue
        size, row = Image.open(io.BytesIO(part)).size, getattr(rule, "row_text", rule.marker)
        own = [START] + [IMAGE if each == row else END for each in re.findall("<.*?>|\n", rule.expand(*size).text)]
        rows = [len(tokens) + index for index, token in enumerate(own) if token == IMAGE]
        images.append(PromptImage(sha256(part).digest(), rows[0], rows[-1] + 1, *size, part))
        tokens += own
    return Prompt(tokens, tuple(images))


class SeeingReplica(LocalReplica):
    """Takes a `Prompt` wherever its base class takes tokens."""

    def image_encoder(self):
        self.encoder = super().image_encoder()
        return self.encoder

    def prompt(self, *parts):
        return make_prompt(self.spec.weights.architecture.vision.rule, *parts)

    def submit(self, prompt, cache_salt="", **sampling):
        tokens, images = prompt if isinstance(prompt, Prompt) else (list(prompt), ())
        own = {"request": (number := next(self._ids)), "images": images}
        self.engine.handle(Submit(number, tokens, Sampling(**sampling), cache_salt, **own))
        return self.answers[number]

    def resume(self, prompt, answer, **sampling):
        self.answers[number := next(self._ids)] = answer
        self.engine.handle(
            Submit(number, prompt.tokens, Sampling(**sampling), "", list(answer.tokens), images=prompt.images)
        )
        self.finish()


class Oracle:
    def __init__(self, folder, **processor_settings):
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        self.model = AutoModelForImageTextToText.from_pretrained(folder, **options)
        name = json.loads((Path(folder) / "preprocessor_config.json").read_text())["image_processor_type"]
        model = name.removesuffix("ImageProcessor").lower().replace("2vl", "2_vl")
        module = import_module(f"transformers.models.{model}.image_processing_pil_{model}")
        self.processor = getattr(module, f"{name}Pil").from_pretrained(folder, **processor_settings)

    @torch.no_grad()
    def logprobs(self, prompt, answer=()):
        """Of each token after the first. Only the prompt's tokens can stand for an image."""
        tokens, kind = prompt.tokens + list(answer), self.model.config.model_type
        pictures = [Image.open(io.BytesIO(image.data)) for image in prompt.images]
        inputs = dict(self.processor([pictures], return_tensors="pt"))
        inputs = {name: each for name, each in inputs.items() if not name.startswith("num_")}
        if kind not in ("idefics3", "smolvlm"):
            inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (
                torch.tensor([tokens]) == IMAGE
            ).int()
        table = self.model(torch.tensor([tokens]), **inputs, use_cache=False).logits[0].log_softmax(-1)
        return table[range(len(tokens) - 1), tokens[1:]].tolist()
