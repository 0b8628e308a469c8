"""Embeds texts of mixed lengths through HTTP, and in process with sentence-transformers and ONNX Runtime's int8.

Every side tokenizes, pools and normalizes, and the peers sort the texts by length, so that they pad little. Each peer
runs at the best of several batch sizes. A ratio is the median of the rounds' ratios. ONNX Runtime needs
`pip install onnxruntime onnx`.
"""

import base64
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from urllib.request import urlopen

import click
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from benchmarks.script import cores, log, machine, rounds_flag, run_script, serve_args_flag
from benchmarks.servers import start_shardline
from shardline.bench.report.table import Table, number

Embed = Callable[[list[str]], NDArray[np.float32]]

SERVERS = {"float32": ["--dtype", "float32"], "bfloat16": ["--dtype", "bfloat16"], "int8": ["--quantize", "int8"]}
CLIENTS = {"one request": (2048, 1), "4 clients, 32 texts a request": (32, 4)}
BATCH_SIZES = (1, 4, 8, 16)
REFERENCE, ONNX = "sentence-transformers", "ONNX Runtime"


def mixed_texts(count: int) -> list[str]:
    """Draws passages of Python's language reference: half have under 30 words, and a few fill the context."""
    draw, words = random.Random(0), " ".join(topics[name] for name in sorted(topics)).split()
    starts = (draw.randrange(len(words) - 1000) for _ in range(count))
    return [" ".join(words[start : start + 2 + min(int(draw.lognormvariate(3.3, 1)), 400)]) for start in starts]


def through_http(url: str, batch: int, users: int, texts: list[str]) -> NDArray[np.float32]:
    def send(start: int) -> bytes:
        body = {"input": texts[start : start + batch], "encoding_format": "base64", "truncate_prompt_tokens": -1}
        with urlopen(f"{url}/v1/embeddings", json.dumps(body).encode()) as response:
            return b"".join(base64.b64decode(each["embedding"]) for each in json.load(response)["data"])

    with ThreadPoolExecutor(users) as pool:
        return np.frombuffer(b"".join(pool.map(send, range(0, len(texts), batch))), "<f4").reshape(len(texts), -1)


def onnx_int8(repository: str, folder: Path) -> Any:
    """Fuses attention and the norms, and then quantizes the weights, as ONNX Runtime's guide to transformers says."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    onnxruntime.disable_telemetry_events()
    fused, quantized = str(folder / "fused.onnx"), str(folder / "int8.onnx")
    optimize_model(hf_hub_download(repository, "onnx/model.onnx"), "bert").save_model_to_file(fused)
    quantize_dynamic(fused, quantized, per_channel=True, extra_options={"DefaultTensorType": 1})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    return onnxruntime.InferenceSession(quantized, options, providers=["CPUExecutionProvider"])


def through_onnx(session: Any, model: Any, batch: int, texts: list[str]) -> NDArray[np.float32]:
    """Takes the mean of each text's tokens, as most models do. The table's last column shows if this one does not."""
    prompts = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
    order, found = np.argsort(list(map(len, prompts))), np.empty((len(texts), model.get_embedding_dimension()), "f4")
    for rows in np.split(order, range(batch, len(texts), batch)):
        ids, mask = np.zeros((2, len(rows), len(prompts[rows[-1]])), np.int64)
        for place, row in enumerate(rows):
            ids[place, : len(prompts[row])], mask[place, : len(prompts[row])] = prompts[row], 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        hidden = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})[0]
        found[rows] = (mask[:, None].astype("f4") @ hidden)[:, 0]
    return np.asarray(found / np.linalg.norm(found, axis=1, keepdims=True), "f4")


def timed(embed: Embed, texts: list[str]) -> tuple[float, NDArray[np.float32]]:
    time.sleep(0.1)  # for the last side's threads to stop spinning
    began, vectors = time.perf_counter(), embed(texts)
    return len(texts) / (time.perf_counter() - began), vectors


def best_batch(run: Callable[[int, list[str]], NDArray[np.float32]], texts: list[str]) -> int:
    speeds = dict.fromkeys(BATCH_SIZES, 0.0)
    for batch in (*BATCH_SIZES, *reversed(BATCH_SIZES)):
        speeds[batch] = max(speeds[batch], timed(partial(run, batch), texts)[0])
    return max(speeds, key=speeds.__getitem__)


@click.command(help=__doc__)
@click.option("--model", default="sentence-transformers/all-MiniLM-L6-v2", show_default=True)
@click.option(
    "--onnx", default="Xenova/all-MiniLM-L6-v2", show_default=True, help="A hub id with its onnx/model.onnx, or ''."
)
@click.option("--texts", "count", type=click.IntRange(32), default=1000, show_default=True)
@click.option("--row", "rows", type=click.Choice(list(SERVERS)), multiple=True, default=list(SERVERS))
@rounds_flag
@serve_args_flag
def embeddings(model: str, onnx: str, count: int, rows: list[str], rounds: int, serve_args: list[str]) -> None:
    from sentence_transformers import SentenceTransformer

    texts, reference = mixed_texts(count), SentenceTransformer(model, device="cpu")
    peers: dict[str, Callable[[int, list[str]], NDArray[np.float32]]] = {
        REFERENCE: lambda batch, texts: reference.encode(texts, batch_size=batch)
    }
    with contextlib.ExitStack() as stack:
        if onnx:
            session = onnx_int8(onnx, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            peers[ONNX] = partial(through_onnx, session, reference)
        sides: dict[tuple[str, str], Embed] = {}
        for name, run in peers.items():
            batch = best_batch(run, texts[: max(count // 4, 128)])
            sides[name, f"batches of {batch}"] = partial(run, batch)
        sides[REFERENCE, "batches of 32"] = partial(peers[REFERENCE], 32)  # its default
        for row in rows:
            server = stack.enter_context(start_shardline(model, [*SERVERS[row], *serve_args]))
            through_http(server.url, 32, 1, texts[:64])
            sides |= {(f"Shardline {row}", how): partial(through_http, server.url, *CLIENTS[how]) for how in CLIENTS}
        speeds, vectors = defaultdict(list), {}
        for turn in range(rounds):
            for side in reversed(sides) if turn % 2 else sides:  # so that a drift in speed favours nobody
                speed, vectors[side] = timed(sides[side], texts)
                speeds[side].append(speed)
                log.info("%s, %s: %.0f texts/s", *side, speed)

    medians = {side: statistics.median(each) for side, each in speeds.items()}
    bars = {peer: speeds[max((side for side in sides if side[0] == peer), key=medians.__getitem__)] for peer in peers}
    table = [
        [
            *(*side, number(speed), f"{number(min(speeds[side]))} to {number(max(speeds[side]))}"),
            *(f"{np.median(np.divide(speeds[side], bar)):.2f}" for bar in bars.values()),
            f"{np.abs(vectors[side] - vectors[REFERENCE, 'batches of 32']).max():.1e}",
        ]
        for side, speed in medians.items()
    ]
    lengths = sorted(map(len, reference.tokenizer(texts, truncation=True)["input_ids"]))
    title = f"{model} on {machine()}: {count} texts of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths)} in all"
    Table(title, ["", "", "texts/s", "range", *(f"over {peer}" for peer in bars), "largest error"], table).print()


if __name__ == "__main__":
    run_script(embeddings)
