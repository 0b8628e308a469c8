"""`shardline bench MODEL`, on a tiny model."""

import json

import pytest
from msgspec import structs
from transformers import LlamaConfig, MixtralConfig

from serving import shardline
from shardline.bench.drafts import Drafts, draft_tables
from shardline.bench.local.fit import fit
from shardline.bench.local.roofline import Roofline
from shardline.bench.local.timing import time_workload
from shardline.bench.workloads import Workload
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.sizing.nodes import GIB, Node
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from shardline_kernels.peaks import Peaks
from shardline_workers.models.sharding import Shard
from shardline_workers.rank.local import LocalReplica
from tiny import SIZES

SHARED = Workload(5, 7, 20, shared_len=64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a config.json and nothing else."""
    LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]).save_pretrained(path := tmp_path_factory.mktemp("config"))
    return path


def spec_for(folder, workload, **flags):
    settings = ModelSettings(model=str(folder), load_format="dummy", dtype="float32", threads=1, **flags)
    return fit(settings, resolve_model(settings), [workload], Node(2, GIB))


def test_it_measures_dummy_weights_on_two_ranks(folder, tmp_path):
    model = ["--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 1}', "--quantize", "int8", "--tp", 2]
    sizes = ["--batch-size", "1,70", "--input-len", 20, "--output-len", "1,3", "--runs", 2]
    files = ["--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.png"]
    result = shardline("bench", folder, *model, *sizes, *files, "--profile", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    rows = {row["workload"]: row for row in report["results"]}
    assert list(rows) == ["1x20/1", "70x20/1", "1x20/3", "70x20/3"]
    assert rows["1x20/1"]["decode_tps"] is None
    assert all(value for name, value in rows["70x20/3"].items() if name not in ("label", "shared_len"))
    assert "attention" in report["profiles"][-1]["decode"]
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 5
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_every_run_computes_a_shared_prefix_once_and_nothing_is_preempted(folder):
    with LocalReplica(spec_for(folder, SHARED)) as replica:
        for _ in range(2):
            timing = time_workload(replica, SHARED)
            assert sum(len(batch.tokens) for batch in timing.prefill.batches) == 64 + 5 * 7
            assert [len(batch.tokens) for batch in timing.decode.batches] == [5] * 19
            assert (timing.prefill.tokens, timing.decode.tokens) == (5 * 71, 5 * 19)


def test_decode_is_charged_for_the_weights_and_the_kv_that_it_reads(folder):
    workload = Workload(2, 10, 2)
    with LocalReplica(spec := spec_for(folder, workload)) as replica:
        step = time_workload(replica, workload).decode.batches
    roofline = Roofline(spec.weights, replica.weight_bytes, Peaks(1, {"float32": 1, "int8": 4}))
    table, layers = 301 * 72, Shard(spec.weights.architecture).layer_weights
    kv_bytes = 2 * 11 * spec.weights.kv_bytes_per_token
    assert roofline.memory_seconds(step) == replica.weight_bytes - 4 * table + kv_bytes  # the embedding is not read
    assert roofline.arithmetic_seconds(step) == 2 * (2 * layers + 2 * table + 11 * 2 * 4 * 6 * 24)


def test_decode_is_charged_for_only_the_chosen_experts_and_the_window(tmp_path):
    MixtralConfig(**SIZES, num_local_experts=5, sliding_window=4).save_pretrained(tmp_path)
    weights = spec_for(tmp_path, workload := Workload(1, 10, 2)).weights
    with LocalReplica(spec_for(tmp_path, workload)) as replica:
        step = time_workload(replica, workload).decode.batches
    roofline = Roofline(weights, weights.estimated_bytes, Peaks(1, {"float32": 1, "int8": 4}))
    used = 2 * 72 * (2 * 9 * 24 + 2 * 3 * 200) + 301 * 72
    assert roofline.memory_seconds(step) == pytest.approx(4 * used + 4 * weights.kv_bytes_per_token, rel=0.005)
    assert roofline.arithmetic_seconds(step) == pytest.approx(2 * used + 4 * 2 * 4 * 6 * 24)


@pytest.mark.parametrize(
    ("workload", "flags", "message"),
    [
        (structs.replace(SHARED, input_len=1000), {}, "needs 1084 positions, and the model has 1024"),
        (SHARED, {"kv_cache_tokens": 128}, "Use --kv-cache-tokens 224"),
        (SHARED, {"max_model_len": 90}, "Use --max-model-len 91"),
        (SHARED, {"max_running": 4}, "Use --max-running 5"),
        (Workload(512, 1000, 24), {"max_running": 512}, "1.0 GiB are free"),
    ],
)
def test_a_workload_that_cannot_fit_is_refused(folder, workload, flags, message):
    with pytest.raises(SetupError, match=message):
        spec_for(folder, workload, **flags)


def test_the_loss_of_a_rank_ends_the_benchmark(folder):
    with LocalReplica(spec_for(folder, SHARED, tp=2), processes=True) as replica:
        replica.followers[0].process.kill()
        with pytest.raises(SetupError, match="A rank ended"):
            time_workload(replica, SHARED)


def test_it_speculates_only_when_asked_and_then_reports_the_drafts(folder):
    workload = Workload(1, 20, 200)
    assert not spec_for(folder, workload).speculate
    with LocalReplica(spec_for(folder, workload, speculate="ngram")) as replica:
        decode = time_workload(replica, workload).decode
    assert (decode.tokens, len(decode.batches)) == (199, 199 - decode.accepted)
    assert draft_tables([Drafts.of(workload, 199, [])]) == []
    [table] = draft_tables([Drafts("copy", 100, 75, 25)])
    assert table.rows == [["copy", "100", "75%", "4.00"]]
