"""Registers the hybrids of Mamba2 and attention: Granite 4 and Nemotron-H."""

from typing import Any

from msgspec.structs import replace

from shardline_core.errors import SetupError, quote
from shardline_workers.models.architecture import LayerSpec, Norms
from shardline_workers.models.families.family import (
    Config,
    Family,
    read_attention,
    read_granite_attention,
    read_granite_gains,
    read_moe,
    require_silu,
)
from shardline_workers.models.specs.feed_forward import Mlp, MoE, Router
from shardline_workers.models.specs.recurrent import Mamba2

MAMBA = ("linear_attention", "mamba")  # a layer's type, in the newer spelling and the older
ATTENTION = ("full_attention", "attention")
NO_LIMIT = 3e38  # on a time step. Unlike infinity, it fits both a float32 and JSON


def _granite(config: Config, index: int) -> LayerSpec:
    sizes = config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_head, config.mamba_d_state
    mamba = Mamba2(
        config.mamba_d_conv, *sizes, _step_limits(config), bool(config.mamba_proj_bias), bool(config.mamba_conv_bias)
    )
    attention, shared = read_granite_attention(config), Mlp(config.shared_intermediate_size, config.activation)
    moe = replace(read_moe(config), shared=shared, routing=Router(gates_shared=False))
    if recurrent := config.layer_types[index] in MAMBA:
        require_silu(config)
    return LayerSpec(
        mamba if recurrent else attention, moe if moe.count else replace(shared, module="mlp.shared_expert")
    )


def _granite_keys(config: Config) -> dict[str, Any]:
    if (positions := config.position_embedding_type) not in ("rope", "nope", None):
        raise SetupError(f"The config's position_embedding_type is {quote(positions)}. Supported: rope, nope.")
    return {} if positions == "rope" else {"rope_parameters": None}


def _nemotron(config: Config, index: int) -> LayerSpec:
    """Each layer is one block. All four kinds are read, so that a model which lacks one has all of its keys read."""
    require_silu(config, "mamba_hidden_act")
    if config.mlp_hidden_act != "relu2":
        raise SetupError(f"The config's mlp_hidden_act is {quote(config.mlp_hidden_act)}. Supported: relu2.")
    sizes = config.mamba_num_heads, config.n_groups, config.mamba_head_dim, config.ssm_state_size
    mamba = Mamba2(config.conv_kernel, *sizes, _step_limits(config), config.use_bias, config.use_conv_bias)
    dense = Mlp(config.intermediate_size, "relu2", config.mlp_bias, gated=False)
    groups = {"groups": config.n_group, "kept_groups": config.topk_group}
    moe = MoE(
        replace(dense, width=config.moe_intermediate_size, bias=False),
        config.n_routed_experts,
        config.num_experts_per_tok,
        replace(dense, width=config.moe_shared_expert_intermediate_size),
        config.norm_topk_prob,
        Router(sigmoid=True, correction=True, gain=float(config.routed_scaling_factor), gates_shared=False, **groups),
        latent=config.moe_latent_size,
    )
    if (kind := config.layers_block_type[index]) in ("mlp", "moe"):
        return LayerSpec(None, moe if kind == "moe" else dense, Norms(before_feed_forward="norm"))
    return LayerSpec(mamba if kind in MAMBA else read_attention(config), None, Norms(before_mixer="norm"))


def _nemotron_respelled(raw: dict[str, Any]) -> dict[str, Any]:
    """The first configs name the head's size otherwise."""
    older = {"head_dim": raw["attention_head_dim"]} if raw.get("attention_head_dim") and not raw.get("head_dim") else {}
    return _plain_floats(raw | older)


def _nemotron_implied(config: Config) -> dict[str, Any]:
    epsilons = dict.fromkeys(("norm_eps", "rms_norm_eps"), config.layer_norm_epsilon)
    mamba = {"mamba_num_groups": config.n_groups, "mamba_state_dim": config.ssm_state_size}
    attention = {"attention_head_dim": config.head_dim, "num_query_groups": config.num_key_value_heads}
    return epsilons | mamba | attention | {"n_shared_experts": 1}


def _plain_floats(raw: dict[str, Any]) -> dict[str, Any]:
    """transformers writes infinity as an object, which only its own reader of files turns back."""
    if not isinstance(limits := raw.get("time_step_limit"), list):
        return raw
    return raw | {"time_step_limit": [NO_LIMIT if each == {"__float__": "Infinity"} else each for each in limits]}


def _step_limits(config: Config) -> tuple[float, float]:
    least, most = config.time_step_limit or (0, NO_LIMIT)
    return min(float(least), NO_LIMIT), min(float(most), NO_LIMIT)


# Keys about training, its maker's kernels or multi-token prediction, and those that are folded into others.
NEMOTRON_UNUSED = (
    *("time_step_min", "time_step_max", "time_step_floor", "time_step_rank", "rescale_prenorm_residual", "expand"),
    *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "moe_shared_expert_overlap"),
    *("num_logits_to_keep", "num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
    *("hybrid_override_pattern", "mamba_proj_bias", "mamba_n_groups", "mamba_d_conv", "mamba_expand", "mamba_dt_min"),
    *("mamba_dt_max", "mamba_dt_limit", "mamba_dt_init_floor", "mamba_conv_bias", "mamba_chunk_size"),
)
FAMILIES = {
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        _granite,
        ("mamba_expand", "mamba_chunk_size", "init_method", "time_step_min", "time_step_max"),
        read_granite_gains,
        implied=lambda _: {"normalization_function": "rmsnorm"},
        layer_types=(*ATTENTION, *MAMBA),
        respell=_plain_floats,
        llama_keys=_granite_keys,
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        _nemotron,
        NEMOTRON_UNUSED,
        implied=_nemotron_implied,
        activation_key="mamba_hidden_act",
        layer_types=(*ATTENTION, *MAMBA, "mlp", "moe"),
        respell=_nemotron_respelled,
        llama_keys=lambda config: {"rms_norm_eps": config.layer_norm_epsilon, "rope_parameters": None},
    ),
}
