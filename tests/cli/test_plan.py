"""`shardline plan`, against arithmetic by hand, the server's own sizing and what ranks really hold."""

import copy
import json
import shlex

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig, AutoModelForImageTextToText

from ggufs import write_gguf
from quantizing import SIZES, write_gptq
from replicas import LocalReplica, make_spec
from shardline.main import serve, shardline
from shardline.plan.cards import find_card
from shardline_core.errors import SetupError
from tiny import write_model

GIB = 1 << 30
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "quantization_config": FP8_BLOCKS}
MIXTRAL = {"model_type": "mixtral", "torch_dtype": "bfloat16"}  # transformers' defaults are those of 8x7B
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 1024, "max_position_embeddings": 1024, "torch_dtype": "float16"}


@pytest.fixture
def plan(tmp_path):
    def run(config, flags, name=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ["plan", str(tmp_path / name), *shlex.split(flags)]
        result = CliRunner().invoke(shardline, arguments, catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in flags else " ".join(result.stdout.split())

    return run


def test_with_no_gpu_it_says_whether_and_how_a_model_would_serve(plan):
    assert "would serve, by its config. Shardline's own kernels run the llama family" in plan(LLAMA_70B, "")
    assert "The eager runner serves transformers' GPT2LMHeadModel" in plan({"model_type": "gpt2"}, "")
    verdict = plan({"model_type": "gpt2", "dtype": "float32"}, "--json")
    assert (verdict["model_impl"], verdict["max_model_len"]) == ("transformers", 1024)
    assert (verdict["weight_bytes"], verdict["kv_bytes_per_token"]) == (4 * 124_439_808, 2 * 12 * 768 * 4)
    assert "quantization" in verdict["lacks"]
    with pytest.raises(SetupError, match="recurrent layers"):
        plan({"model_type": "jamba"}, "")
    assert "Its task is embed, for texts of up to 510 tokens" in plan({"model_type": "xlm-roberta"}, "")


def test_an_8_bit_cache_holds_nearly_twice_the_tokens(plan):
    verdict = plan(LLAMA_70B, "--kv-dtype int8 --json")
    assert (verdict["kv_dtype"], verdict["kv_bytes_per_token"]) == ("int8", 2 * 80 * 8 * (128 + 4))
    flags = "--gpu H100 --count 4 --tp 4 --quantize none"
    [wide], [narrow] = (plan(LLAMA_70B, f"{flags} --json --kv-dtype {each}") for each in ("auto", "fp8"))
    assert narrow["kv_tokens"] / wide["kv_tokens"] == pytest.approx(256 / 132, rel=0.01)
    assert "--kv-dtype fp8" in plan(LLAMA_70B, f"{flags} --kv-dtype fp8")


def test_every_rank_holds_and_reads_the_whole_latent_cache(plan):
    config, flags = {"model_type": "deepseek_v3"}, "--gpu H200 --count 16 --tp 8,16 --quantize fp8"
    assert plan(config, "--json")["kv_bytes_per_token"] == 61 * 576 * 2
    text = plan(config, flags)
    assert "671 billion weights, 37.6 active" in text and "the whole of latent attention's cache" in text
    for row in plan(config, f"{flags} --json"):
        assert row["kv_bytes_per_token"] == row["tp"] * 61 * 576 * 2
        copied = 61 * 7168 * (1536 + 576) * (1 + 2 / 128) + 58 * 7168 * 256 * 2  # down projections and routers
        shared = (36.6e9 - 61 * 7168 * (1536 + 576) - 58 * 7168 * 256) * (1 + 2 / 128) + 61 * 512 * 128 * 256
        assert 4800e9 / row["single_tps"] == pytest.approx(copied + shared / row["tp"] + 4096 * 61 * 576 * 2, rel=0.01)


def test_deepseek_v3_takes_a_stage_on_each_of_two_nodes(plan, tmp_path):
    text = plan(DEEPSEEK_V3, "--gpu H100 --count 16")
    assert "--tp 8 --pp 2 --ray-address auto Stage 1: layers 0 to 31 on 8 GPU(s)" in text
    flags = serve.make_context("serve", text.partition("shardline serve ")[2].partition(" Stage")[0].split()).params
    across, staged = (row for row in plan(DEEPSEEK_V3, "--gpu H100 --count 16 --json") if row["fits"])
    assert [(row["tp"], row["pp"], row["gpus"]) for row in (across, staged)] == [(16, 1, 16), (8, 2, 16)]
    assert staged["kv_bytes_per_token"] == 8 * 61 * 576 * 2 and staged["kv_tokens"] > 2 * across["kv_tokens"]

    sizes = {"tp": flags["tp"], "pp": flags["pp"], "kv_cache_tokens": None}
    served = make_spec(tmp_path, gpu=find_card("H100").idle, load_format="dummy", **sizes)
    first, second = staged["stages"]
    assert (served.kv_cache_tokens, served.weights.cuts) == (staged["kv_tokens"], (second["first_layer"],))
    assert first["layers"] + second["layers"] == 61
    assert first["rank_weight_bytes"] == pytest.approx(second["rank_weight_bytes"], rel=0.02)
    assert "The fewest GPUs that would: 16 for fp8-checkpoint (TP 8, PP 2)" in plan(DEEPSEEK_V3, "--gpu H100 --count 8")


def test_a_pipeline_serves_one_user_no_faster_than_one_stage_and_many_as_replicas_would(plan):
    flags = "--gpu H200 --count 4 --tp 2 --quantize none --json"
    [whole] = plan(LLAMA_70B, f"{flags} --max-running 8")
    [staged] = plan(LLAMA_70B, f"{flags} --max-running 16 --pp 2")
    assert [(row["replicas"], row["users"]) for row in (whole, staged)] == [(2, 16), (1, 16)]
    assert staged["single_tps"] == pytest.approx(whole["single_tps"], rel=0.001)
    assert 0.97 * whole["total_tps"] < staged["total_tps"] <= whole["total_tps"]


def test_stages_are_proposed_only_between_nodes_and_while_they_hold_more_users(plan):
    def depths(flags):
        return [(row["tp"], row["pp"]) for row in plan(LLAMA_70B, f"{flags} --quantize none --json") if row["pp"] > 1]

    assert depths("--gpu H100 --count 8") == depths("--gpu H100 --count 64") == []
    assert depths("--gpu H100 --count 64 --gpus-per-node 2") == [(2, 2), (2, 3)]
    two, three, four = plan(LLAMA_70B, "--gpu H100 --count 24 --tp 2 --pp 2,3,4 --quantize none --json")
    assert three["users"] / two["users"] > 1.1 > four["users"] / three["users"]
    assert depths("--gpu T4 --count 4 --gpus-per-node 2") == [(2, 2)]  # which shows that it does not fit
    assert depths("--gpu H100 --users 20 --gpus-per-node 1") == [(1, 3)]


def test_an_indexer_adds_its_keys_and_shortens_what_is_read(plan):
    config, flags = {"model_type": "glm_moe_dsa", "index_topk_freq": 4}, "--gpu H200 --count 8 --tp 8 --quantize fp8"
    [short], [long] = (plan(config, f"{flags} --context {context} --json") for context in (2048, 102048))
    indexers = 2 + 76 // 4
    assert long["kv_bytes_per_token"] == 8 * (78 * 576 + indexers * 128) * 2
    assert 4800e9 / long["single_tps"] - 4800e9 / short["single_tps"] == pytest.approx(100_000 * indexers * 128 * 2)


def test_a_hybrids_state_is_counted_for_each_sequence_and_not_for_each_token(plan):
    config, state = {"model_type": "qwen3_next"}, 36 * 4 * (32 * 128 * 128 + 3 * 8192)
    verdict, [row] = plan(config, "--json"), plan(config, "--gpu H200 --quantize fp8 --context 16 --json")
    for figures in (verdict, row):
        assert (figures["kv_bytes_per_token"], figures["state_bytes_per_sequence"]) == (12 * 2 * 2 * 256 * 2, state)
    assert row["kv_tokens"] * row["kv_bytes_per_token"] + row["users"] * state < row["kv_bytes"]


def test_a_config_alone_counts_its_vision_tower_on_the_first_rank(plan):
    config = {"model_type": "qwen3_vl", "text_config": SMALL, "vision_config": {"out_hidden_size": 256}}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    tower = 2 * model.model.visual.num_parameters()
    assert plan(config, "--json")["vision_bytes"] == pytest.approx(tower, rel=0.02)
    [row] = plan(config, "--gpu L4 --count 2 --tp 2 --quantize int8 --json")
    assert 2 * row["rank_weight_bytes"] - row["weight_bytes"] == pytest.approx(tower, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "NVFP4", "ignore": ["model.layers.[012].*", "*.self_attn*", "*.mlp.shared_experts*"]},
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"0": {"weights": {"num_bits": 4, "group_size": 32}}},
            "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj$", "re:(a*)*b"],
        },
    ],
    ids=["nvfp4", "int4"],
)
def test_only_the_routed_experts_are_narrow_if_the_config_names_the_rest(plan, settings):
    wide, narrow = (
        plan({"model_type": "deepseek_v3", "quantization_config": own}, "--json") for own in (None, settings)
    )
    saved = 58 * 256 * 3 * 7168 * 2048 * (2 - (4.625 if "quant_algo" in settings else 4.5) / 8)
    assert wide["weight_bytes"] - narrow["weight_bytes"] == pytest.approx(saved)


def test_an_eager_model_is_planned_by_its_tp_plan_and_never_quantized(plan):
    one, two = plan({"model_type": "olmoe", "num_hidden_layers": 2}, "--gpu H100 --count 2 --json")
    assert (one["scheme"], two["scheme"], two["backend"]) == ("none", "none", "reference")
    assert two["rank_weight_bytes"] < 0.7 * one["rank_weight_bytes"]


def test_a_70b_model_fits_three_v100s_only_when_quantized(plan):
    rows = {(row["scheme"], row["tp"]): row for row in plan(LLAMA_70B, "--gpu V100-32GB --count 3 --json")}
    assert {tp for scheme, tp in rows if scheme == "none"} == {1, 2, 3}
    assert {key for key, row in rows.items() if row["fits"]} == {("int8", 3), ("fp8", 3)} | {
        (f"int4-{group}", tp) for group in (32, 64, 128) for tp in (2, 3)
    }
    assert rows["none", 3]["weight_bytes"] == pytest.approx(2 * 70_553_706_496, rel=1e-4)
    assert (rows["none", 3]["kv_tokens"], rows["none", 3]["users"], rows["none", 3]["single_tps"]) == (0, 0, None)

    row = rows["int4-32", 3]
    assert (row["backend"], row["dtype"], row["kv_bytes_per_token"]) == ("reference", "float16", 2 * 80 * 8 * 128 * 2)
    fullest = row["rank_weight_bytes"] + row["kv_bytes"] * 3 / 8  # it has three of the eight KV heads
    assert 25 * GIB < fullest < 0.9 * 32 * GIB
    assert row["users"] == row["kv_tokens"] // 4096
    assert row["single_tps"] < 900e9 / (row["rank_weight_bytes"] + 4 * 70e9 / 3)  # a float16 copy, written and read


def test_it_says_what_a_v100_cannot_do_and_gives_a_command_that_the_server_takes(plan, tmp_path):
    text = plan(LLAMA_70B, "--gpu 'Tesla V100-SXM2-32GB' --count 3 --context 8192")
    assert all(words in text for words in ("estimates", "too old for the CUDA kernels", "widens", "CUDA 12.6"))
    assert "too old" not in plan(LLAMA_70B, "--gpu A100-80GB --count 3")
    flags = serve.make_context("serve", text.partition("shardline serve ")[2].partition(" - ")[0].split()).params
    assert [flags[name] for name in ("model", "tp", "quantize", "max_model_len")] == [str(tmp_path), 3, "int8", 8192]


def test_it_says_when_only_the_workspace_is_in_the_way(plan):
    flags = "--gpu H100 --quantize fp8"
    assert "fp8 at TP 1 fit, but not with" in plan(LLAMA_70B, flags)
    [tight], [fitting] = (plan(LLAMA_70B, f"{flags} {more} --json") for more in ("", "--step-tokens 512"))
    assert (tight["fits"], fitting["fits"]) == (False, True)
    assert tight["rank_workspace_bytes"] > fitting["rank_workspace_bytes"]


def test_the_memory_that_is_given_chooses_between_a_names_cards():
    assert (find_card("A100", 40).name, find_card("A100", 79).name) == ("A100-40GB", "A100-80GB")


def test_when_nothing_fits_it_names_the_gpus_that_would(plan):
    text = plan(LLAMA_70B, "--gpu V100-16GB --count 3 --quantize int8,int4-32", "config.json")
    assert "The fewest GPUs that would: 7 for int8, 4 for int4-32." in text


@pytest.mark.parametrize("gpu", ["V100-32GB", "L40S"])
def test_it_fits_just_what_the_server_would_start_with_the_same_cache(plan, tmp_path, gpu):
    for row in plan(LLAMA_70B, f"--gpu {gpu} --count 4 --quantize none,int8,int4-128 --json"):
        flags = {"quantize": row["scheme"], "tp": row["tp"], "load_format": "dummy", "kv_cache_tokens": None}
        try:
            tokens = make_spec(tmp_path, gpu=find_card(gpu).idle, **flags).kv_cache_tokens
        except SetupError:
            tokens = 0
        assert (row["fits"], row["kv_tokens"]) == (tokens > 0, tokens)


@pytest.mark.parametrize(
    ("config", "scheme", "tp"),
    [
        ({"model_type": "llama", "tie_word_embeddings": True}, "none", 1),
        ({"model_type": "mistral", "sliding_window": 64}, "int8", 3),
        ({"model_type": "qwen2_moe", "num_experts": 6, "moe_intermediate_size": 128}, "int4-32", 2),
        ({"model_type": "smollm3", "pad_token_id": 0}, "int8", 2),
        ({"model_type": "olmo2"}, "none", 3),
        ({"model_type": "deepseek_v32", "num_key_value_heads": 8, "index_n_heads": 8}, "int4-32", 3),
    ],
)
def test_the_bytes_are_those_that_the_ranks_hold(plan, tmp_path, config, scheme, tp):
    [row] = plan(SMALL | config, f"--gpu H100 --count {tp} --tp {tp} --quantize {scheme} --json")
    replica = LocalReplica(tmp_path, load_format="dummy", quantize=scheme, tp=tp, kv_cache_tokens=64)
    assert row["weight_bytes"] == pytest.approx(replica.weight_bytes, rel=0.05)
    caches = [layer.cache for runner in replica.runners for layer in runner.layers.caches]
    assert 64 * row["kv_bytes_per_token"] == sum(cache.data.nbytes for cache in caches)


@pytest.mark.parametrize("kind", ["gptq", "awq", "Q8_0"])
def test_a_quantized_checkpoint_is_planned_as_it_is(tmp_path, kind):
    source, path = write_model(tmp_path / "source", **SIZES), tmp_path / kind
    if kind == "Q8_0":
        write_gguf(source, path := path.with_suffix(".gguf"), kind)
    else:
        write_gptq(source, path, kind)
    held = LocalReplica(path, dtype="float16").runners[0].weight_bytes
    if path.is_dir():
        (path / "model.safetensors").unlink()
    arguments = ["plan", str(path), "--gpu", "L4", "--dtype", "float16", "--json"]
    [row] = json.loads(CliRunner().invoke(shardline, arguments, catch_exceptions=False).stdout)
    assert kind.lower() in row["scheme"].lower() and row["weight_bytes"] == pytest.approx(held, rel=0.05)
    with pytest.raises(SetupError, match="already quantized"):
        CliRunner().invoke(shardline, [*arguments, "--quantize", "int8"], catch_exceptions=False)


def test_one_user_reads_two_experts_and_many_read_them_all(plan):
    [row] = plan(MIXTRAL, "--gpu H200 --quantize none --context 16 --json")
    assert row["weight_bytes"] == pytest.approx(2 * 46.7e9, rel=0.001)
    assert row["single_tps"] == pytest.approx(4800 / (2 * 12.75), rel=0.01)
    assert (row["users"], row["limited_by"]) == (256, "--max-running")
    assert row["user_tps"] == pytest.approx(4800 / (2 * 46.7), rel=0.01)


def test_a_window_saves_reading_and_memory(plan):
    whole, windowed = (
        plan({"model_type": "mistral", "sliding_window": window}, "--gpu L4 --quantize int8 --context 32768 --json")[0]
        for window in (None, 4096)
    )
    assert windowed["users"] > 3 * whole["users"] > 0
    assert windowed["kv_bytes"] == whole["kv_bytes"] and windowed["kv_tokens"] > 3 * whole["kv_tokens"]
    assert 300e9 / whole["single_tps"] - 300e9 / windowed["single_tps"] == pytest.approx(28672 * 131072)


@pytest.mark.parametrize("floor", ["", "--min-speed 40"])
def test_users_get_the_fewest_gpus_that_hold_them(plan, floor):
    flags = f"--gpu A100-80GB --input-len 3000 --output-len 500 --quantize int8 --json {floor}"
    [needed] = plan(LLAMA_70B, f"{flags} --users 150")
    enough, fewer = (plan(LLAMA_70B, f"{flags} --count {needed['gpus'] - less}") for less in (0, 1))
    assert max(row["users"] for row in fewer) < 150 <= needed["users"] <= max(row["users"] for row in enough)
    assert needed["context"] == 3500 and (needed["user_tps"] >= 40) == bool(floor)


@pytest.mark.parametrize(
    ("name", "card"),
    [("NVIDIA A100-SXM4-40GB", "A100-40GB"), ("a100 80gb pcie", "A100-80GB-PCIe"), ("rtx4090", "RTX-4090-24GB")],
)
def test_a_gpu_is_known_by_its_other_names(name, card):
    assert find_card(name).name == card


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--count 2", "--gpu is needed"),
        ("--gpu V100-64GB", "not known. Use one of V100-32GB"),
        ("--gpu T4 --count 2 --users 5", "not both"),
        ("--gpu T4 --users 5 --input-len 100", "both --input-len and --output-len"),
        ("--gpu T4 --tp 4", "Use --count 4"),
        ("--gpu T4 --count 4 --tp 4 --pp 1,2", "--tp 4 with --pp 2 needs 8 GPUs"),
        ("--gpu T4 --gpus-per-node 4 --pp 3", "--pp 3 needs 3 GPUs"),
        ("--gpu T4 --context 200000", "limit of 131072"),
        ("--gpu T4 --quantize auto", "Plan for those two"),
        ("--gpu V100 --dtype bfloat16", "Use --dtype float16"),
        ("--gpu-memory 24 --min-speed 10", "needs --gpu-bandwidth"),
        ("--gpu-memory 24 --gpu-capability ampere", "such as 8.6"),
    ],
)
def test_a_bad_flag_is_named(plan, flags, message):
    with pytest.raises(SetupError, match=message):
        plan(LLAMA_70B, flags)
