"""The registry of models by `model_type`. A family turns transformers' config into the spec of each layer."""

from shardline_workers.models.families import attention_only, encoders, latent, lfm2, mamba, qwen

FAMILIES = {
    **attention_only.FAMILIES,
    **latent.FAMILIES,
    **qwen.FAMILIES,
    **mamba.FAMILIES,
    **lfm2.FAMILIES,
    **encoders.FAMILIES,
}
# Real checkpoints of these have activations past 65,504. A CPU's are float32 whatever the weights' dtype.
OVERFLOW_FLOAT16 = ("gemma2", "gemma3_text", "glm4")
