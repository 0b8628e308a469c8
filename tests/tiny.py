"""Small random models written by transformers, and transformers' own answers for any model."""

import copy
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VOCABULARY = 49152

# No size is a multiple of a tile, a group or a TP size.
SIZES = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}
GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 6.0, "residual_multiplier": 0.4, "logits_scaling": 1.5}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 70}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMOLLM3 = TOKENS | {"num_hidden_layers": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 32}
GEMMA = {"sliding_window": 21, "query_pre_attn_scalar": 17, "final_logit_softcapping": 3.0}
GEMMA3_ROPE = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_theta": 100.0}}
GEMMA4 = {"sliding_window": 21, "final_logit_softcapping": 3.0, "global_head_dim": 40, "attention_k_eq_v": True}
GEMMA4 |= {"num_global_key_value_heads": 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 70}
GLM_EXPERTS = {"n_routed_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 70, "n_shared_experts": 2}
GLM_EXPERTS |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
LLAMA4 = {"num_hidden_layers": 6, "no_rope_layer_interval": 3, "interleave_moe_layer_step": 2}
LLAMA4 |= {"attention_chunk_size": 21, "floor_scale": 9, "intermediate_size_mlp": 90, "num_local_experts": 5}
LATENT = {"kv_lora_rank": 22, "q_lora_rank": 28, "qk_rope_head_dim": 24, "qk_nope_head_dim": 12, "v_head_dim": 20}
LATENT |= {"num_key_value_heads": 6}
DEEPSEEK = LATENT | GLM_EXPERTS | {"first_k_dense_replace": 1}
DEEPSEEK |= {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 0.3}}
DEEPSEEK_V2 = {"q_lora_rank": None, "topk_method": "group_limited_greedy", "attention_bias": True, "mlp_bias": True}
# With few heads, many of an indexer's scores are zero, and transformers breaks those ties in no stated order.
INDEXER = {"index_topk": 37, "index_n_heads": 23, "index_head_dim": 26}
DELTA = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"linear_key_head_dim": 20, "linear_value_head_dim": 12}
DELTA_EXPERTS = DELTA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 90}
GRANITE4 = GRANITE | {"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3, "mamba_chunk_size": 16}
GRANITE4 |= {"mamba_n_heads": 8, "mamba_d_state": 10, "num_local_experts": 5, "shared_intermediate_size": 90}
NEMOTRON = {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "moe"], "num_hidden_layers": 5}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 20, "moe_latent_size": 40}
NEMOTRON |= GLM_EXPERTS | {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 90, "chunk_size": 16}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# What each family has of its own, turned on, in enough layers to hold each kind.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "qwen2": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW | {"attention_bias": True},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "phi3": {"sliding_window": 21, "head_dim": 12, "pad_token_id": 0, "eos_token_id": 2},
    "mixtral": {"sliding_window": 21, "num_local_experts": 5},
    "qwen2_moe": QWEN_WINDOW | QWEN_EXPERTS | {"shared_expert_intermediate_size": 90},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "granitemoe": GRANITE | {"num_local_experts": 9, "num_experts_per_tok": 4, "tie_word_embeddings": True},
    "smollm3": SMOLLM3 | {"use_sliding_window": True, "sliding_window": 21, "attention_bias": True, "mlp_bias": True},
    "olmo2": {"attention_bias": True, "eos_token_id": 2},
    "olmo3": TOKENS | {"num_hidden_layers": 4, "sliding_window": 21, "rope_parameters": {"full_attention": YARN}},
    "ministral3": {"sliding_window": 21, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "gemma": {"attention_bias": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE},
    "gemma4_text": GEMMA4 | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 301},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": False, "global_head_dim": 512, "initializer_range": 0.05},
    "gpt_oss": {"sliding_window": 21, "num_local_experts": 7, "swiglu_limit": 1.0, "rope_parameters": YARN},
    "glm": TOKENS,
    "glm4": TOKENS,
    "glm4_moe": GLM_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": TOKENS | {"num_local_experts": 7, "num_experts_per_tok": 3, "partial_rotary_factor": 0.5},
    "llama4_text": LLAMA4 | {"num_experts_per_tok": 2},
    "deepseek_v2": DEEPSEEK | DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK | {"attention_bias": True},
    "glm4_moe_lite": LATENT | GLM_EXPERTS | {"rope_interleave": False},
    "deepseek_v32": DEEPSEEK | INDEXER,
    "glm_moe_dsa": DEEPSEEK | INDEXER | {"num_hidden_layers": 4, "index_topk_freq": 2},
    "minicpm3": LATENT | {"scale_emb": 6, "dim_model_base": 48},
    "qwen3_next": DELTA_EXPERTS | {"mlp_only_layers": [0], "linear_conv_kernel_dim": 3},
    "qwen3_5_text": DELTA | {"attention_bias": True},
    "qwen3_5_moe_text": DELTA_EXPERTS,
    "granitemoehybrid": GRANITE4 | {"mamba_proj_bias": True, "time_step_limit": [0.7, 1.4]},
    "nemotron_h": NEMOTRON | {"mlp_bias": True},
    "lfm2": LFM2 | {"conv_bias": True, "block_multiple_of": 10, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid", "nemotron_h", "lfm2", "lfm2_moe")
# The language models that transformers runs only within a vision model.
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 3]}, "head_dim": 12}
WRAPPED = {
    "qwen2_vl_text": TOKENS | SECTIONS | QWEN_WINDOW,
    "qwen2_5_vl_text": TOKENS | SECTIONS,
    "qwen3_vl_text": SECTIONS | {"attention_bias": True},
    "qwen3_vl_moe_text": SECTIONS | QWEN_EXPERTS | {"mlp_only_layers": [0]},
}
# Some architectures that only the eager runner serves.
OTHERS = {
    "cohere2": TOKENS | {"sliding_window": 21, "sliding_window_pattern": 2, "head_dim": 12, "logit_scale": 0.9},
    "starcoder2": TOKENS | {"sliding_window": 21},
    "gpt_neox": {"head_dim": 12},
    "olmoe": TOKENS | {"num_experts": 7, "num_experts_per_tok": 3, "head_dim": 12},
    "youtu": TOKENS | LATENT,
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **copy.deepcopy(SIZES | (FAMILIES | WRAPPED | OTHERS)[family] | changes))


def randomize(model):
    """Norms and scalars start as ones and biases as zeros, which would hide a mistake in any of them."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("_bias")):
            tensor += torch.randn_like(tensor) * (2 if name.endswith("sinks") else 0.2)
    return model


def write_model(folder, shard_size="1GB", family="llama", original_format=True, **config):
    torch.manual_seed(0)
    model = randomize(AutoModelForCausalLM.from_config(tiny_config(family, **config)))
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=original_format)
    return Path(folder)


def write_servable_model(folder, **config):
    """With SmolLM2's tokenizer and chat template."""
    write_model(folder, vocab_size=SMOL_VOCABULARY, **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOL, name), folder)
    return Path(folder)


class Oracle:
    def __init__(self, model, kind=AutoModelForCausalLM):
        softcap = getattr(AutoConfig.from_pretrained(model), "attn_logit_softcapping", None)
        eager = {"experts_implementation": "eager"} | (
            {"attn_implementation": "eager"} if softcap else {}
        )  # SDPA drops it
        self._model = kind.from_pretrained(model, dtype=torch.float32, **eager)

    @torch.no_grad()
    def logprobs(self, tokens, unseen=0):
        """Of each token after the first. With `unseen=1`, the model is not shown the last."""
        table = self._model(torch.tensor([tokens[: len(tokens) - unseen]])).logits[0].log_softmax(-1)
        return table[range(len(tokens) - 1), tokens[1:]].tolist()

    @torch.no_grad()
    def greedy(self, tokens, count):
        answer = []
        for _ in range(count):
            answer.append(int(self._model(torch.tensor([tokens + answer])).logits[0, -1].argmax()))
        return answer

    @torch.no_grad()
    def greedy_with_cache(self, tokens, count):
        """For a real model, which is slow to read the whole text again for each token. It never picks an end token."""
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return self._model.generate(torch.tensor([tokens]), do_sample=False, **lengths)[0, len(tokens) :].tolist()
