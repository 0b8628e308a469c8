"""Says how a model would serve, on any hardware. A model that would not has been refused by now."""

import msgspec

from shardline.bench.report.table import number
from shardline_cluster.model.resolve import Model
from shardline_cluster.model.specs import describe_runner
from shardline_cluster.sizing.nodes import GIB


def show_verdict(name: str, model: Model, as_json: bool) -> None:
    weights, architecture = model.weights, model.weights.architecture
    if as_json:
        fields = {
            "model": name,
            "model_impl": architecture.model_impl,
            "family": architecture.family,
            "lacks": architecture.lacks,
            "dtype": weights.dtype,
            "scheme": weights.scheme.name,
            "weight_bytes": weights.estimated_bytes,
            "kv_bytes_per_token": weights.kv_bytes_per_token,
            "max_model_len": architecture.max_positions,
        }
        print(msgspec.json.format(msgspec.json.encode(fields).decode()))
        return
    form = weights.scheme.name if model.quantized else weights.dtype
    print(f"{name} would serve, by its config. {describe_runner(architecture)}.")
    print(
        f"Its weights take {number(weights.estimated_bytes / GIB)} GiB as {form}, and its KV cache "
        f"{number(weights.kv_bytes_per_token / 1024)} KiB a token, for up to {architecture.max_positions:,} tokens."
    )
    print("With --gpu NAME, `shardline plan` estimates which TP sizes fit, and how many users they hold.")
