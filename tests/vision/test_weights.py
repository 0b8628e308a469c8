"""Where a tower's weights and processor come from, and what is served without them."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from saving import Shards, resolve, travelled
from shardline_cluster.model.resolve import resolve_model
from shardline_core.settings import ModelSettings
from towers import FAMILIES, SeeingReplica, picture, write_model

GREEDY = {"max_tokens": 3, "temperature": 0, "logprobs": 0}


def describe(source, **flags):
    with SeeingReplica(source, **flags) as replica:
        return replica.answer(replica.prompt(3, picture(50, 40), 2), **GREEDY)


def rewritten(folder, target, change):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    save_file(change(load_file(folder / "model.safetensors")), target / "model.safetensors")
    return target


@pytest.mark.parametrize(
    ("family", "form", "encrypted"),
    [("qwen3_vl", "safetensors", False), ("gemma4", "tensorizer", False), ("gemma3", "safetensors", True)],
)
def test_a_quantized_save_keeps_the_tower_at_any_tp_size(written, tmp_path, family, form, encrypted):
    (key := tmp_path / "key").write_text("ab" * 32)
    keyed = {"key_file": str(key)} if encrypted else {}
    shards = Shards(written(family), quantize="int8", dtype="bfloat16", tp=2)
    save = shards.save(tmp_path / "save", form, **keyed)
    assert Shards(save, tp=3, **keyed).checksum == shards.checksum
    assert describe(save, **keyed) == describe(written(family), quantize="int8", dtype="bfloat16")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_the_names_in_memory_load_like_the_makers(written, tmp_path, family):
    assert describe(write_model(tmp_path, family, original_format=False)) == describe(written(family))


def test_gemma_3s_first_names_load(written, tmp_path):
    def nest(tensors):
        plain = {name.replace("vision_model.", ""): each for name, each in tensors.items()}
        return {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in plain.items()}

    assert describe(rewritten(written("gemma3"), tmp_path, nest)) == describe(written("gemma3"))


def test_qwens_flat_config_and_a_nested_processor_config_are_read(written, tmp_path):
    shutil.copytree(written("qwen2_5_vl"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (tmp_path / "config.json").write_text(json.dumps(text | config))
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": FAMILIES["qwen2_5_vl"].pixels}))
    assert describe(tmp_path) == describe(written("qwen2_5_vl"))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma4", "smolvlm"])
def test_sizing_counts_the_tower_on_rank_0(written, family):
    shards = Shards(written(family), tp=2)
    held = [sum(each.numel() for each in layers.tower.values()) for layers, _ in shards.ranks]
    assert held == [pytest.approx(shards.weights.architecture.vision.weights, rel=0.15), 0]
    assert travelled(shards.weights) == shards.weights


@pytest.mark.parametrize(
    ("settings", "why"),
    [(None, "has no preprocessor_config.json"), ("[", "not valid"), ('{"patch_size": 0}', "not valid")],
)
def test_without_a_usable_processor_the_text_is_served_under_the_same_version(written, tmp_path, settings, why):
    shutil.copytree(written("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    before, file = resolve(tmp_path), tmp_path / "preprocessor_config.json"
    file.write_text(settings) if settings else file.unlink()
    model = resolve(tmp_path)
    assert (model.images, model.weights.version) == (None, before.weights.version)
    assert why in model.no_images
    assert SeeingReplica(tmp_path).answer([3, 4], **GREEDY) == SeeingReplica(written("qwen3_vl")).answer(
        [3, 4], **GREEDY
    )


def test_new_weights_with_no_processor_take_the_served_models(written, tmp_path):
    shutil.copytree(written("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").unlink()
    served = resolve(written("qwen3_vl"))
    assert resolve_model(ModelSettings(model=str(tmp_path)), replaced=served).images == served.images


def test_a_checkpoint_with_no_tower_says_so(written, tmp_path):
    rewritten(written("qwen3_vl"), tmp_path, lambda all: {k: v for k, v in all.items() if "visual" not in k})
    assert (resolve(tmp_path).images, "no vision tower" in resolve(tmp_path).no_images) == (None, True)


def test_a_tower_that_lacks_a_tensor_fails_only_requests_with_images(written, tmp_path):
    rewritten(written("qwen3_vl"), tmp_path, lambda all: {k: v for k, v in all.items() if "pos_embed" not in k})
    assert "lacks the vision tower's tensor visual.pos_embed.weight" in describe(tmp_path).error
    assert SeeingReplica(tmp_path).answer([3, 4], **GREEDY).finish == "length"


def test_a_tower_that_is_narrower_than_its_model_fails_only_requests_with_images(tmp_path):
    replica = SeeingReplica(write_model(tmp_path, "qwen2_5_vl", tower={"out_hidden_size": 40}))
    assert "rows have 40 numbers, and not 72" in replica.answer(replica.prompt(3, picture(50, 40)), **GREEDY).error
    assert replica.answer([3, 4], **GREEDY).finish == "length"


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_random_weights_take_images(written, family):
    assert describe(written(family), load_format="dummy").finish == "length"


def test_a_stopped_shard_takes_images_once_it_starts_again(written):
    replica = SeeingReplica(written("gemma3"))
    first = replica.answer(prompt := replica.prompt(3, picture(50, 40), 2), **GREEDY)
    replica.runners[0].stop()
    replica.runners[0].start()
    replica.restart()
    assert replica.answer(prompt, **GREEDY) == first
