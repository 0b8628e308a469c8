"""The Llama family."""

from torch import Tensor

from shardline_kernels.ops import Ops
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.parts import Parts
from shardline_workers.weights.sharding import Axis


class Layer:
    def __init__(self, name: str, architecture: Architecture, parts: Parts) -> None:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attention}.q_proj": Axis.QUERY, f"{attention}.k_proj": Axis.KV, f"{attention}.v_proj": Axis.KV}
        gate_up = {f"{mlp}.gate_proj": Axis.MLP, f"{mlp}.up_proj": Axis.MLP}
        self.attention_norm = parts.norm(f"{name}.input_layernorm")
        self.qkv = parts.linear(qkv, Axis.HIDDEN, architecture.attention_bias)
        self.attention = parts.self_attention()
        self.out = parts.linear({f"{attention}.o_proj": Axis.HIDDEN}, Axis.QUERY, architecture.attention_bias)
        self.mlp_norm = parts.norm(f"{name}.post_attention_layernorm")
        self.gate_up = parts.linear(gate_up, Axis.HIDDEN, architecture.mlp_bias)
        self.down = parts.linear({f"{mlp}.down_proj": Axis.HIDDEN}, Axis.MLP, architecture.mlp_bias)

    def attend(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return self.attention(ops, self.qkv(ops, self.attention_norm(ops, x, residual)))

    def feed_forward(self, ops: Ops, attended: Tensor, residual: Tensor) -> Tensor:
        x = self.mlp_norm(ops, self.out(ops, attended), residual)
        return self.down(ops, ops.gated_silu(self.gate_up(ops, x)))


class Llama:
    def __init__(self, architecture: Architecture, parts: Parts) -> None:
        self.vocabulary = parts.vocabulary("model.embed_tokens", "lm_head")
        self.layers = [Layer(f"model.layers.{i}", architecture, parts) for i in range(architecture.layers)]
        self.norm = parts.norm("model.norm")

    def __call__(self, ops: Ops) -> Tensor:
        """Returns [logit rows, vocabulary]. A layer's output is added to the residual by the norm that follows."""
        x, residual = None, self.vocabulary.embed(ops)
        for layer in self.layers:
            attended = layer.attend(ops, x, residual)
            if layer is self.layers[-1]:  # every token's KV is stored by now
                attended, residual = ops.select(attended), ops.select(residual)
            x = layer.feed_forward(ops, attended, residual)
        return self.vocabulary.logits(ops, self.norm(ops, x, residual))
