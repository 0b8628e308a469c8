"""Gives the value that the weights version hashes for an architecture."""

from msgspec.structs import asdict, replace

from shardline_workers.models.architecture import Architecture
from shardline_workers.models.families import FAMILIES
from shardline_workers.models.specs.base import Spec
from shardline_workers.models.specs.feed_forward import Mlp, MoE


def identity(model: Architecture) -> object:
    """Returns the specs' values, or for a model that the first release served, the flat record that it hashed.

    Clients see the version as `system_fingerprint`, so that record's fields and their order must never change.
    """
    if model.eager:
        return model.eager.model_class, model.eager.config
    specs = model.layer_specs
    moes = {i: spec.feed_forward for i, spec in enumerate(specs) if isinstance(spec.feed_forward, MoE)}
    mlps = [spec.feed_forward for spec in specs if isinstance(spec.feed_forward, Mlp)]
    moe = next(iter(moes.values()), None)
    first_release = FAMILIES[model.family].first_release and not model.pooler
    if not first_release or (moe.expert if moe else mlps[0]).activation != "silu":
        return _without_defaults(replace(model, vision=None, mtp_layers=()))
    attention = model.attentions[0]
    return {
        "family": model.family,
        "layers": len(specs),
        "hidden": model.hidden,
        "intermediate": model.intermediate,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "vocab_size": model.vocab_size,
        "max_positions": model.max_positions,
        "norm_eps": model.norm_eps,
        "tied_embeddings": model.tied_embeddings,
        "rope_frequencies": attention.rope.frequencies,
        "rope_gain": attention.rope.gain,
        "short_tokens": model.short_tokens,
        "long_frequencies": attention.rope.long_frequencies,
        "qkv_bias": attention.qkv_bias,
        "output_bias": attention.output_bias,
        "mlp_bias": mlps[0].bias if mlps else False,
        "head_norms": attention.qk_norm == "head",
        "windows": [each.window for each in model.attentions if model.family not in ("llama", "granite", "granitemoe")],
        "attention_scale": attention.scale,
        "embedding_gain": model.embedding_gain,
        "residual_gain": model.residual_gain,
        "logit_gain": model.logit_gain,
        "experts": moe
        and {
            "layers": list(moes),
            "count": moe.count,
            "chosen": moe.chosen,
            "width": moe.expert.width,
            "shared_width": moe.shared.width if moe.shared else 0,
            "normalized": moe.normalized,
        },
    }


def _without_defaults(value: object) -> object:
    """msgspec's omit_defaults compares by identity, so with it a pickled copy would have another version."""
    if isinstance(value, Spec):
        defaults = dict(zip(value.__struct_fields__[::-1], value.__struct_defaults__[::-1], strict=False))
        return {name: _without_defaults(own) for name, own in asdict(value).items() if own != defaults.get(name, ...)}
    return list(map(_without_defaults, value)) if isinstance(value, tuple) else value
