"""Translates the names that makers give tensors into the model's own, and tells which ones serving never reads."""

import re
from functools import lru_cache

from shardline_workers.models.architecture import Architecture
from shardline_workers.models.specs.attention import Attention

# These apply in order.
RENAMED = {
    # Multimodal checkpoints'
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
    r"^model\.text_model\.": "model.",
    # Nemotron-H's, whose every block is called the mixer
    r"^backbone\.": "model.",
    r"^model\.embeddings?\.": "model.embed_tokens.",
    r"\.mixer\.(?=[qkvo]_proj\.)": ".self_attn.",
    r"\.mixer\.(?=(in_proj|out_proj|conv1d|norm)\.|(A_log|D|dt_bias)$)": ".mamba.",
    r"\.mixer\.": ".mlp.",
    r"^model\.(norm_f|embedding_norm)\.": "model.norm.",  # the second is LFM2's
    # Mixtral's, MiniMax's and Llama 4's
    r"\.(block_sparse_moe|feed_forward)\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.mlp\.e_score_": ".mlp.gate.e_score_",
    # GraniteMoe's, gpt-oss's and Llama 4's
    r"\.mlp\.router\.(layer\.)?": ".mlp.gate.",
    r"\.mlp\.input_linear\.weight": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight": ".mlp.experts.down_proj",
    # Granite 4's
    r"\.shared_mlp\.input_linear\.": ".mlp.shared_expert.gate_up_proj.",
    r"\.shared_mlp\.output_linear\.": ".mlp.shared_expert.down_proj.",
    # LFM2's
    r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
    r"\.self_attn\.([qk])_layernorm\.": r".self_attn.\1_norm.",
    r"\.mlp\.expert_bias$": ".mlp.gate.e_score_correction_bias",
    # GLM's
    r"\.shared_experts\.": ".shared_expert.",
    # Gemma 4's
    r"(?<=\d)\.router\.proj\.": ".mlp.gate.",
    r"(?<=\d)\.experts\.": ".mlp.experts.",
}
# An encoder's, in order too. Its model's own names pass through unchanged.
ENCODER_RENAMED = {
    r"^(?:bert\.|roberta\.|model\.)?(?:encoder\.)?(?=embeddings\.|layers?\.|final_norm\.)": "model.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"\.embeddings\.(word|tok)_embeddings\.": ".embed_tokens.",
    r"\.embeddings\.position_embeddings\.": ".embed_positions.",
    r"\.embeddings\.token_type_embeddings\.": ".embed_types.",
    r"\.embeddings\.(LayerNorm|norm)\.": ".embed_norm.",
    r"^model\.embeddings\.(?=\w+_ids$)": "",  # buffers, which hold only their own indices
    r"^model\.layer\.": "model.layers.",
    r"\.attention\.self\.([qkv])(uery|ey|alue)\.": r".self_attn.\1_proj.",
    r"\.(attention\.output\.dense|attn\.Wo)\.": ".self_attn.o_proj.",
    r"\.attn\.Wqkv\.": ".self_attn.qkv_proj.",
    r"\.attention\.output\.LayerNorm\.": ".attn_norm.",
    r"\.intermediate\.dense\.": ".mlp.up_proj.",
    r"\.mlp\.Wi\.": ".mlp.gate_up_proj.",
    r"\.(output\.dense|mlp\.Wo)\.": ".mlp.down_proj.",
    r"\.output\.LayerNorm\.": ".mlp_norm.",
    r"^model\.final_norm\.": "model.norm.",
    r"^(bert\.pooler|classifier)\.dense\.": "head.dense.",  # RoBERTa's classifier never reads its pooler
    r"^classifier\.(out_proj\.)?": "score.",
}
EXPERT = re.compile(r"\.experts\.\d+\.")
OTHER_MEDIA = re.compile(
    r"(model\.)?((vision|audio)_(tower|model|embedder)|embed_(vision|audio)|(multi_modal|mm)_projector"
    r"|visual|connector)\."
)
LAYER = re.compile(r"model\.layers\.(\d{1,9})\.(self_attn\.[kv]_(proj|norm)\.)?")
MTP = re.compile(r"(?:model\.)?(?:language_model\.)?mtp\.")
MTP_PARTS = {  # a head's modules outside its layers, as Qwen, DeepSeek and NVIDIA name them
    **dict.fromkeys(("fc", "eh_proj"), "eh_proj"),
    **dict.fromkeys(("pre_fc_norm_embedding", "enorm"), "enorm"),
    **dict.fromkeys(("pre_fc_norm_hidden", "hnorm"), "hnorm"),
    **dict.fromkeys(("shared_head.norm", "final_layernorm"), "norm"),
}
IN_MTP = re.compile(rf"(?:layers\.(\d{{1,9}})\.)?(?:({'|'.join(map(re.escape, MTP_PARTS))})\.)?(.*)", re.DOTALL)
MTP_COPIES = ("embed_tokens.", "embeddings.", "shared_head.head.", "lm_head.")  # of the model's own tensors


def model_name(stored: str) -> str:
    """Gives the model's name for a tensor. A layer may have thousands of experts' tensors, which are renamed alike."""
    if not (expert := EXPERT.search(stored)):
        return _renamed(stored)
    return _renamed(stored.replace(expert[0], ".experts.0.", 1)).replace(".experts.0.", expert[0], 1)


@lru_cache(maxsize=4096)
def _renamed(stored: str) -> str:
    for old, new in RENAMED.items():
        stored = re.sub(old, new, stored)
    return stored


def encoder_name(stored: str) -> str:
    """Gives an encoder's name for a tensor. Only those of its embeddings and layers begin with "model."."""
    for old, new in ENCODER_RENAMED.items():
        stored = re.sub(old, new, stored)
    return stored


def is_unused(stored: str, model: Architecture) -> bool:
    """Tells whether a tensor is for images or audio, for a head that the model does without, or for shared KV."""
    if not (layer := LAYER.match(name := model_name(stored))):
        if name.startswith("lm_head."):
            return not model.has_lm_head
        return bool(OTHER_MEDIA.match(stored) or MTP.match(stored))
    index, count = int(layer[1]), len(model.layer_specs)
    if index >= count:
        return index < count + model.draft_layers
    mixer = model.layer_specs[index].mixer
    return bool(layer[2]) and isinstance(mixer, Attention) and mixer.kv_source is not None


def mtp_name(stored: str, model: Architecture) -> str | None:
    """Names a tensor of the model's MTP head, such as mtp.eh_proj.weight. Any other gives None.

    Where a checkpoint has a head for each depth, only the first is taken, and it drafts at every depth.
    """
    own, after = MTP.match(stored), f"model.layers.{len(model.layer_specs)}."
    if not (own or (stored := model_name(stored)).startswith(after)):
        return None
    parts = IN_MTP.fullmatch(stored[own.end() :] if own else f"layers.0.{stored.removeprefix(after)}")
    if not parts or int(parts[1] or 0) >= len(model.mtp_layers) or parts[3].startswith(MTP_COPIES):
        return None
    return f"mtp.{MTP_PARTS[parts[2]]}.{parts[3]}" if parts[2] else f"mtp.{parts[0]}"
