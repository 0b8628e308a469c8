"""Files that llama.cpp's own converter and quantizer write, and its own tokenizer cases."""

import json
import shutil
import subprocess
import unicodedata
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from ggufs import convert_with_llama_cpp, write_gguf
from programs import from_conda_forge, llama_cpp_source
from quantizing import PROMPT, SIZES, check_everywhere, check_scores, edit_config, with_tensors, write_gpt_oss
from replicas import LocalReplica
from saving import Shards, resolve
from shardline_core.tokenizer.tokenizer import Tokenizer
from tiny import FAMILIES as EVERY_FAMILY
from tiny import HYBRIDS, LATENT, YARN, Oracle, write_model

# test_gguf_mixers.py has the others.
FAMILIES = [name for name, own in EVERY_FAMILY.items() if name not in HYBRIDS and not own.keys() >= LATENT.keys()]
SEPARATOR = "\n__ggml_vocab_test__\n"
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [3.0, 2.0] * 4}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NARROW = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
NO_SCALAR = {"query_pre_attn_scalar": 16}
# It writes no window for the older families but Phi-3, no dense layer among Qwen's experts, and none of these numbers.
CHANGES = {
    **{family: {"use_sliding_window": False, "mlp_only_layers": []} for family in FAMILIES if "qwen" in family},
    **{family: {"sliding_window": None} for family in ("mistral", "mixtral", "smollm3")},
    "llama": {"rope_parameters": LLAMA3 | ORIGINAL},
    "phi3": {"rope_parameters": LONG_ROPE | ORIGINAL, **ORIGINAL},
    "ministral3": {"sliding_window": None, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "gemma2": NO_SCALAR,
    "gemma3_text": NO_SCALAR | {"num_hidden_layers": 6, "sliding_window_pattern": 6},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
    "minimax_m2": {"rotary_dim": 8},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192, "rope_parameters": LLAMA3 | ORIGINAL},
}
CHANGES["qwen2"]["rope_parameters"] = {"rope_type": "yarn", "factor": 32.0} | ORIGINAL
CHANGES["qwen3"] |= SIZES | {"head_dim": 16, "intermediate_size": 256}  # wide enough for K-quants
CHANGES["ministral3"]["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": 0.5}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each family's folder has its GGUF file beside it. gpt-oss is converted from MXFP4, and its folder dequantized."""
    folder = tmp_path_factory.mktemp("converted")
    for family in FAMILIES:
        write_model(folder / family, family=family, **NARROW | {"head_dim": 16} | CHANGES.get(family, {}))
    for family in ("gemma3_text", "gemma4_text", "gemma4_unified_text"):  # it counts their tokens
        (folder / family / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 301}, "added_tokens": []}))
    edit_config(folder / "gemma4_unified_text", architectures=["Gemma4UnifiedForConditionalGeneration"])
    edit_config(folder / "glm", seq_length=1024, layernorm_epsilon=1.5625e-7)  # it reads only ChatGLM's keys
    glm = edit_config(folder / "glm4_moe", num_nextn_predict_layers=1)
    tensors = load_file(glm / "model.safetensors")
    draft = {name.replace("layers.1.", "layers.2."): each.clone() for name, each in tensors.items()}
    save_file(draft | tensors | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}, glm / "model.safetensors")
    plain = (gpt_oss := folder / "gpt_oss").rename(folder / "plain")
    weights = write_gpt_oss(plain, gpt_oss)
    convert_with_llama_cpp({folder / family: [] for family in FAMILIES})
    shutil.rmtree(gpt_oss)
    with_tensors(plain, gpt_oss, weights)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_what_llama_cpp_converts_answers_as_the_original(converted, family):
    expected, flags = Oracle(converted / family).logprobs(PROMPT), {"dtype": "float32", "tp": 2}
    flags |= {"backend": "reference"} if family == "gpt_oss" else {}  # which does not round the experts' activations
    assert LocalReplica(converted / f"{family}.gguf", **flags).score(PROMPT) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "gpt_oss", "glm4_moe", "llama4_text"])
def test_a_save_of_what_llama_cpp_converts_gives_the_same_answers(converted, tmp_path, family):
    save = Shards(file := converted / f"{family}.gguf", tp=3).save(tmp_path / "save")
    assert LocalReplica(save).score(PROMPT) == LocalReplica(file).score(PROMPT)


@pytest.mark.parametrize(
    "kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q2_K", "Q3_K_M", "IQ4_NL", "IQ4_XS"]
)
def test_what_llama_quantize_writes_is_held_as_gguf_dequantizes(converted, tmp_path, kind):
    quantize = from_conda_forge("llama-quantize", "llama.cpp=*=cpu*")
    subprocess.run([quantize, converted / "qwen3.gguf", file := tmp_path / "model.gguf", kind], check=True)
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(file).tensors}
    names, originals = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1), converted / "qwen3" / "model.safetensors"
    weights = {name: torch.tensor(stored[names.get_name(name, [".weight", ".bias"])]) for name in load_file(originals)}
    assert check_everywhere(file, weights, tmp_path) == (f"gguf-{kind}" if "Q" in kind else "none")
    check_scores(file, Oracle(with_tensors(originals.parent, tmp_path / "plain", weights)).logprobs(PROMPT))


@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "refact", "starcoder", "gpt-2", "mpt"),
        *("deepseek-coder", "deepseek-llm", "gemma-4"),
    ],
)
def test_llama_cpps_own_tokenizer_cases_pass(plain, name):
    file = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    model = resolve(plain, tokenizer=str(file))
    tokenizer = Tokenizer.load(model.tokenizer_folder, ())
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    for text, tokens in zip(texts, expected, strict=True):
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):  # unlike Qwen, llama.cpp leaves accents loose
            assert tokenizer.encode(text, False) == tokens


@pytest.mark.parametrize("pre", ["deepseek-v3", "kimi-k2", "lfm2"])
def test_text_is_split_as_llama_tokenize_splits_it(plain, tmp_path, pre):
    """llama.cpp has no vocabulary of these, so both take one in which any two bytes merge unless a split parts them."""
    texts = (llama_cpp_source() / "models" / "ggml-vocab-qwen35.gguf.inp").read_bytes().decode()
    text = texts.replace(SEPARATOR, " ") + " it's漢字CamelCase ÉtéÀ .net 12345 ひらがなカタカナ cafe\u0301 a/b\r\n"
    if pre == "kimi-k2":  # llama.cpp leaves out what Kimi's pattern says of capitals and accents
        text = "".join(each for each in text.lower() if not unicodedata.category(each).startswith("M"))
    whole = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]
    pairs = sorted({whole[at : at + 2] for at in range(len(whole) - 1)})
    own = {"model": "gpt2", "pre": pre, "tokens": [*sorted(ByteLevel.alphabet()), *pairs], "add_bos_token": False}
    own["merges"] = [" ".join(pair) for pair in pairs]
    write_gguf(plain, file := tmp_path / "m.gguf", keys={f"tokenizer.ggml.{key}": value for key, value in own.items()})
    (tmp_path / "text").write_bytes(text.encode())
    command = [from_conda_forge("llama-tokenize", "llama.cpp=*=cpu*"), "-m", file, "-f", tmp_path / "text"]
    theirs = subprocess.run([*command, "--ids", "--no-escape", "--log-disable"], check=True, capture_output=True)
    model = resolve(plain, tokenizer=str(file))
    assert Tokenizer.load(model.tokenizer_folder, ()).encode(text, False) == json.loads(theirs.stdout)
