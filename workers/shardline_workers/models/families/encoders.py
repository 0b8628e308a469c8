"""Registers the encoders: BERT, RoBERTa with its kin, and ModernBERT."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from shardline_core.errors import SetupError, quote
from shardline_workers.models.architecture import LayerSpec, Norms
from shardline_workers.models.families.family import Config, Family, read_attention, read_biases, read_mlp
from shardline_workers.models.specs.base import check_size
from shardline_workers.models.specs.feed_forward import Mlp
from shardline_workers.models.specs.pooling import Dense, Encoder, LayerNorm, Pooler

GELUS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
POOLER_KEYS = ("fc_size", "num_attention_heads", "num_fc_layers", "size_per_head", "type")  # from TensorFlow's BERT
BERT_NO_EFFECT = (
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "output_past", "directionality"),
    *(f"pooler_{name}" for name in POOLER_KEYS),
)
MODERNBERT_NO_EFFECT = (
    *("classifier_activation", "classifier_bias", "classifier_pooling", "decoder_bias", "deterministic_flash_attn"),
    *("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta", "initializer_cutoff_factor"),
    *("layer_norm_eps", "position_embedding_type", "reference_compile", "repad_logits_with_grad", "layer_types"),
    *("sparse_prediction", "sparse_pred_ignore_index"),
)


def _llama_keys(config: Config, eps: float) -> dict[str, Any]:
    if config.num_attention_heads > 0 and config.hidden_size % config.num_attention_heads:
        raise SetupError(f"The config's hidden_size is not a multiple of its {config.num_attention_heads} heads.")
    return {"num_key_value_heads": config.num_attention_heads, "rms_norm_eps": eps}


def _bert_layer(config: Config, _: int) -> LayerSpec:
    attention = read_attention(config, qkv_bias=True, output_bias=True, bidirectional=True)
    mlp = Mlp(config.intermediate_size, f"ungated_{config.activation}", bias=True, gated=False)
    return LayerSpec(attention, mlp, Norms(after_mixer="attn_norm", after_feed_forward="mlp_norm"))


def _bert_fields(config: Config, counts_from_padding: bool) -> dict[str, Any]:
    check_size("type_vocab_size", config.type_vocab_size)
    encoder = Encoder(positions=config.max_position_embeddings, token_types=config.type_vocab_size)
    if not counts_from_padding:
        return {"encoder": encoder}
    check_size("pad_token_id", padding := config.pad_token_id, least=0, most=encoder.positions - 2)
    return {"encoder": replace(encoder, padding_token=padding), "max_positions": encoder.positions - padding - 1}


def _bert_classifier(config: Config) -> Pooler:
    hidden = config.hidden_size
    return Pooler(
        "rerank", ("cls",), (Dense("head.dense", hidden, hidden, activation="tanh"), Dense("score", hidden, 1))
    )


def _modernbert_layer(config: Config, index: int) -> LayerSpec:
    local = config.layer_types[index] == "sliding_attention"
    check_size("local_attention", config.local_attention, least=2)
    window = config.local_attention // 2 + 1 if local else 0
    attention = read_attention(config, window=window, bidirectional=True, **read_biases(config))
    norms = Norms(before_mixer="attn_norm" if index else None, before_feed_forward="mlp_norm")
    return LayerSpec(attention, read_mlp(config, config.mlp_bias), norms)


def _modernbert_classifier(config: Config) -> Pooler:
    if config.classifier_activation != "gelu":
        raise SetupError(f"The config's classifier_activation is {quote(config.classifier_activation)}, not gelu.")
    dense = Dense("head.dense", hidden := config.hidden_size, hidden, config.classifier_bias, "gelu")
    norm = LayerNorm("head.norm", hidden, config.norm_bias, config.norm_eps)
    return Pooler("rerank", (config.classifier_pooling,), (dense, norm, Dense("score", hidden, 1)))


BERT = Family(
    "BertModel",
    _bert_layer,
    BERT_NO_EFFECT,
    partial(_bert_fields, counts_from_padding=False),
    implied=lambda _: {"position_embedding_type": "absolute"},
    llama_keys=lambda config: _llama_keys(config, config.layer_norm_eps) | {"rope_parameters": None},
    activations=GELUS | {"relu": "relu"},
    classifier=_bert_classifier,
    encoder=True,
)
ROBERTA = BERT._replace(architecture="RobertaModel", fields=partial(_bert_fields, counts_from_padding=True))
FAMILIES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA._replace(architecture="XLMRobertaModel"),
    "camembert": ROBERTA._replace(architecture="CamembertModel"),
    "modernbert": Family(
        "ModernBertModel",
        _modernbert_layer,
        MODERNBERT_NO_EFFECT,
        lambda config: {"encoder": Encoder(config.norm_bias, final_norm=True)},
        activation_key="hidden_activation",
        llama_keys=lambda config: _llama_keys(config, config.norm_eps),
        activations=GELUS | {"silu": "silu"},
        classifier=_modernbert_classifier,
        encoder=True,
    ),
}
