"""Says how a model would serve, on any hardware. A model that would not has been refused by now."""

import msgspec

from shardline.bench.report.table import number
from shardline_cluster.model.resolve import Model
from shardline_cluster.model.specs import describe_runner
from shardline_cluster.sizing.nodes import GIB

MIB = 1 << 20


def show_verdict(name: str, model: Model, as_json: bool) -> None:
    weights, architecture = model.weights, model.weights.architecture
    pages, state = weights.rank_page_bytes(0), weights.rank_state_bytes(0)
    if as_json:
        fields = {
            "model": name,
            "model_impl": architecture.model_impl,
            "family": architecture.family,
            "task": architecture.task,
            "lacks": architecture.lacks,
            "dtype": weights.dtype,
            "kv_dtype": weights.kv_dtype,
            "scheme": weights.scheme.name,
            "weight_bytes": weights.estimated_bytes,
            "vision_bytes": weights.tower_bytes,
            "kv_bytes_per_token": pages,
            "state_bytes_per_sequence": state,
            "max_model_len": model.text_tokens or architecture.max_positions,
        }
        print(msgspec.json.format(msgspec.json.encode(fields).decode()))
        return
    form = weights.scheme.name if model.quantized else weights.dtype
    print(f"{name} would serve, by its config. {describe_runner(architecture)}.")
    if model.pooling:
        print(
            f"Its task is {architecture.task}, for texts of up to {model.text_tokens:,} tokens. "
            f"Its weights take {number(weights.estimated_bytes / GIB)} GiB as {form}."
        )
        return
    cache = "KV cache" if weights.kv_dtype == "auto" else f"{weights.kv_dtype} KV cache"
    print(
        f"Its weights take {number(weights.estimated_bytes / GIB)} GiB as {form}, and its {cache} "
        f"{number(pages / 1024)} KiB a token, for up to {architecture.max_positions:,} tokens."
    )
    if state:
        print(f"Its recurrent layers keep {number(state / MIB)} MiB for each sequence, and for each cached snapshot.")
    if weights.tower_bytes:
        print(f"Its vision tower is {number(weights.tower_bytes / GIB)} GiB of those weights, and is never quantized.")
    print("With --gpu NAME, `shardline plan` estimates which TP and PP sizes fit, and how many users they hold.")
