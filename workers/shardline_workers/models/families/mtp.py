"""Describes the heads for multi-token prediction (MTP), which all families that have one build alike."""

from msgspec.structs import replace

from shardline_workers.models.architecture import Architecture, LayerSpec
from shardline_workers.models.specs.attention import Attention
from shardline_workers.models.specs.feed_forward import MoE
from shardline_workers.models.specs.latent import LatentAttention

WITH_MTP = (
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"),
    *("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
)


def mtp_layers(model: Architecture) -> tuple[LayerSpec, ...]:
    """Returns the layers that the model's head has if its checkpoint has one, or none if its family has no head.

    A head has the model's own attention, with any indexer, and then its experts or else its MLP.
    """
    attending = [each for each in model.layer_specs if _attends_by_itself(each)]
    feeding = [each for each in model.layer_specs if each.feed_forward]
    if model.family not in WITH_MTP or not attending or not feeding:
        return ()
    first, second = attending[-1], max(feeding, key=lambda each: isinstance(each.feed_forward, MoE))
    return (replace(first, feed_forward=second.feed_forward),) if first.feed_forward else (first, second)


def _attends_by_itself(layer: LayerSpec) -> bool:
    if isinstance(layer.mixer, LatentAttention):
        return bool(layer.mixer.indexer) or not layer.mixer.picked
    return isinstance(layer.mixer, Attention)
