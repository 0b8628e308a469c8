"""Defines how a family is registered, and reads the blocks that many families' configs spell alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from shardline_core.errors import SetupError, quote
from shardline_workers.models.architecture import LayerSpec
from shardline_workers.models.specs.attention import Attention
from shardline_workers.models.specs.feed_forward import Mlp, MoE, Router
from shardline_workers.models.specs.pooling import Dense, Pooler

Config = Any  # transformers' config as one layer sees it, with `head_dim`, `rope` and `activation` worked out

# From `hidden_act` to the ops' name for it.
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
WINDOWS = ("use_sliding_window", "max_window_layers")
PARTIAL = ("partial_rotary_factor",)
SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # how makers name `read_sigmoid_moe`'s rule


def _decoder_classifier(config: Config) -> Pooler:
    return Pooler("rerank", ("lasttoken",), (Dense("score", config.hidden_size, 1, bias=False),))


class Family(NamedTuple):
    """Registers one `model_type`: how its layers are built, and which of its config keys have no effect."""

    architecture: str  # as in a config's `architectures`
    layer: Callable[[Config, int], LayerSpec]
    no_effect: tuple[
        str, ...
    ] = ()  # keys that transformers ignores, folds into others, or reads only if a switch is on
    fields: Callable[[Config], dict[str, Any]] = lambda _: {}  # of `Architecture`, where they differ from Llama's
    first_release: bool = False  # such a family keeps its weights versions, and only warns of an unknown key
    implied: Callable[[Config], dict[str, Any]] = lambda _: {}  # makers' keys that may only say what the family does
    rope_settings: tuple[str, ...] = ()  # those that it takes besides the scaling's own
    activation_key: str = "hidden_act"
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # the names that its config's may have
    respell: Callable[[dict[str, Any]], dict[str, Any]] = lambda raw: raw  # into what transformers can read
    # Values for the keys that every family needs under Llama's names, where its own config lacks them. With a
    # `rope_parameters` of None, it has no rotation.
    llama_keys: Callable[[Config], dict[str, Any]] = lambda _: {}
    other_names: tuple[str, ...] = ()  # other makers' `model_type`s and architectures for the same mathematics
    per_layer_keys: tuple[str, ...] = ()  # those that `per_layer_config` may set
    # How its tensors of all experts are stored, if not as [experts, outputs, inputs] with the gate's rows first.
    transposed_experts: bool | None = False  # None if they come both ways, and their shape tells
    interleaved_experts: bool = False
    activations: dict[str, str] = ACTIVATIONS
    classifier: Callable[[Config], Pooler] = _decoder_classifier  # the head of its ForSequenceClassification
    encoder: bool = False  # it only embeds and reranks


def read_attention(config: Config, **changes: Any) -> Attention:
    plain = Attention(config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.rope)
    return replace(plain, **changes)


def read_biases(config: Config) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def read_window(config: Config, index: int) -> int:
    window, kinds = config.sliding_window or 0, getattr(config, "layer_types", None)
    if kinds and len(kinds) != config.num_hidden_layers:
        raise SetupError(f"The config's layer_types has {len(kinds)} entries, for {config.num_hidden_layers} layers.")
    return window if not kinds or kinds[index] == "sliding_attention" else 0


def read_mlp(config: Config, bias: bool = False) -> Mlp:
    return Mlp(config.intermediate_size, config.activation, bias)


def read_moe(config: Config) -> MoE:
    return MoE(read_mlp(config), config.num_local_experts, config.num_experts_per_tok)


def read_qwen_moe(config: Config, index: int, shared_width: int, normalized: bool) -> Mlp | MoE:
    expert = Mlp(config.moe_intermediate_size, config.activation)
    shared = Mlp(shared_width, config.activation) if shared_width else None
    moe = MoE(expert, config.num_experts, config.num_experts_per_tok, shared, normalized)
    dense = (index in config.mlp_only_layers, (index + 1) % config.decoder_sparse_step, not moe.count)
    return read_mlp(config) if any(dense) else moe


def read_shared_moe(config: Config, router: Router, normalized: bool) -> MoE:
    """Reads experts as DeepSeek spells them, with some that every token goes through."""
    expert = Mlp(config.moe_intermediate_size, config.activation)
    shared = replace(expert, width=expert.width * config.n_shared_experts) if config.n_shared_experts else None
    return MoE(expert, config.n_routed_experts, config.num_experts_per_tok, shared, normalized, router)


def read_sigmoid_moe(config: Config) -> MoE:
    """Reads DeepSeek V3's experts, which many later families took over."""
    groups = {"groups": config.n_group, "kept_groups": config.topk_group}
    router = Router(sigmoid=True, correction=True, gain=config.routed_scaling_factor, gates_shared=False, **groups)
    return read_shared_moe(config, router, bool(config.norm_topk_prob))


def read_draft_layers(config: Config) -> dict[str, Any]:
    return {"draft_layers": int(getattr(config, "num_nextn_predict_layers", 1) or 0)}


def require_silu(config: Config, key: str = "hidden_act") -> None:
    """Refuses another activation where it would follow a recurrent mixer's convolution."""
    if config.activation != "silu":
        raise SetupError(f"The config's {key} is {quote(getattr(config, key))}; a recurrent layer takes only silu.")


def read_granite_attention(config: Config) -> Attention:
    return read_attention(config, scale=float(config.attention_multiplier), **read_biases(config))


def read_granite_gains(config: Config) -> dict[str, Any]:
    return {
        "embedding_gain": float(config.embedding_multiplier),
        "residual_gain": float(config.residual_multiplier),
        "logit_gain": 1 / config.logits_scaling,
    }
