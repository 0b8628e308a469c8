"""`shardline.LLM`, on a tiny model. tests/e2e/test_exactness.py compares it with a server."""

import asyncio
import io
import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import towers
from adapters import write_adapter
from photos import SMOLVLM, chat_part, drawing, saved, user
from shardline import LLM, ApiError, SetupError
from tiny import Oracle, tiny_config, write_servable_model

PROMPT = list(range(100, 140))
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1 << 17)


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    adapters = {"tuned": write_adapter(tmp_path_factory.mktemp("adapter"), model)}
    with LLM(model, threads=1, max_num_seqs=4, dtype="Float", adapters=adapters) as llm:
        yield llm


def test_it_matches_transformers(llm, model):
    [result], oracle = llm.generate(PROMPT, logprobs=2, echo=True, **GREEDY), Oracle(model)
    assert (result.token_ids, result.finish_reason) == (oracle.greedy(PROMPT, 6), "length")
    assert (result.prompt_token_ids, result.prompt_logprobs[0]) == (PROMPT, None)
    expected = oracle.logprobs(PROMPT + result.token_ids)
    assert result.prompt_logprobs[1:] + result.logprobs == pytest.approx(expected, abs=1e-4)
    assert [max(top, key=top.get) for top in result.top_logprobs] == result.token_ids


def test_prompts_may_be_one_or_many_and_text_or_ids(llm):
    [text] = llm.generate("Once upon a time", **GREEDY)
    ids = text.prompt_token_ids
    for one in (ids, tuple(ids), np.array(ids), torch.tensor(ids), [ids], [iter(ids)], ["Once upon a time"]):
        assert [each.text for each in llm.generate(one, **GREEDY)] == [text.text]
    for two in (["Once upon a time", ids], np.array([ids, ids]), torch.tensor([ids, ids]), iter([ids, ids])):
        assert [each.text for each in llm.generate(two, **GREEDY)] == [text.text] * 2
    assert llm.generate([]) == llm.chat([]) == []
    assert [each.text for each in llm.chat([HELLO, HELLO], **GREEDY)] == [llm.chat(HELLO, **GREEDY)[0].text] * 2


def test_more_prompts_than_a_server_would_queue_keep_their_order_and_share_a_prefix(llm):
    results = llm.generate([[*PROMPT, token] for token in range(1200)], max_tokens=1, n=2)
    assert [each.prompt_token_ids[-1] for each in results] == [token for token in range(1200) for _ in range(2)]
    assert results[-1].cached_tokens == 32


def test_a_stop_string_ends_a_sequence_that_would_run_on(llm):
    [whole] = llm.generate(PROMPT, **GREEDY)
    [cut] = llm.generate(PROMPT, stop=whole.text[3:6], **GREEDY | {"max_tokens": 100_000})
    assert (cut.text, cut.finish_reason) == (whole.text.partition(whole.text[3:6])[0], "stop")
    assert llm._engine.idle


def test_a_grammar_works_inside_a_running_event_loop(llm):
    async def notebook():
        return llm.chat(HELLO, response_format={"type": "json_schema", "schema": {"enum": ["yes", "no"]}}, n=3)

    assert {json.loads(each.text) for each in asyncio.run(notebook())} <= {"yes", "no"}


def test_model_names_an_adapter(llm):
    [base], [tuned] = (llm.generate(PROMPT, model=name, logprobs=0, **GREEDY) for name in (None, "tuned"))
    assert base.logprobs != tuned.logprobs


def test_threads_may_share_it(llm):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: llm.generate("Hi", seed=seed % 2, logit_bias={7: 1}), range(8)))
    assert results[2:] == results[:-2] and results[0] != results[1]


@pytest.mark.parametrize(
    ("prompts", "fields", "message"),
    [
        ("Hi", {"temprature": 0}, "temperature"),
        ("Hi", {"temperature": 3}, "temperature"),
        ("Hi", {"temperature": float("nan")}, "got nan"),
        ("Hi", {"stop": {"a"}}, "got a set"),
        ("Hi", {"stream": True}, "whole results"),
        ("Hi", {"model": "other"}, "does not exist"),
        ("Hi", {"guided_regex": "("}, "cannot be enforced"),
        ("Hi", {"logit_bias": {np.int64(3): 1}}, "keys must be"),
        (None, {}, "got None"),
        (b"Hi", {}, "got a bytes"),
        (["Hi", [10**9]], {}, "prompt 1 of the call"),
    ],
)
def test_a_bad_request_names_its_cause_and_harms_nothing(llm, prompts, fields, message):
    with pytest.raises(ApiError, match=message):
        llm.generate(prompts, **fields)
    assert llm._engine.idle and llm.generate("Hi", **GREEDY)[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantise": "int8"}, "Did you mean quantize"),
        ({"tp": 0}, "tp=0 is not valid"),
        ({"tp": True}, "tp=True is not valid"),
        ({"dtype": "int3"}, "bfloat16"),
        ({"kv_cache_dtype": "fp8_e5m2", "device": "cpu"}, "--kv-dtype fp8 needs a GPU"),
        ({"replicas": 2}, "one replica"),
        ({"hf_overrides": {"max_position_embeddings": 64}, "max_model_len": 65}, "limit of 64"),
    ],
)
def test_a_bad_setting_names_its_cause(model, settings, message):
    with pytest.raises(SetupError, match=message):
        LLM(model, **settings)


def test_a_failed_start_ends_its_threads_while_its_error_is_kept(tmp_path):
    weights = load_file(file := write_servable_model(tmp_path) / "model.safetensors")
    weights["model.norm.weight"][:] = float("nan")
    save_file(weights, file, {"format": "pt"})
    before = set(threading.enumerate())
    with pytest.raises(SetupError) as kept:
        LLM(tmp_path, tp=2, threads=1, dtype=torch.float32)
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before and "not finite" in str(kept.value)


def test_ctrl_c_ends_a_call_and_leaves_it_usable(llm, monkeypatch):
    step, heard = llm._engine.step, threading.Event()

    def interrupting():
        if not heard.is_set():  # Python misses a signal that comes just as a thread begins to wait
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return step()

    def interrupt_once(*_):
        if not heard.is_set():
            heard.set()
            raise KeyboardInterrupt

    monkeypatch.setattr(llm._engine, "step", interrupting)
    before = signal.signal(signal.SIGINT, interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPT, **GREEDY | {"max_tokens": 100_000})
    assert len(llm.generate(PROMPT, **GREEDY)[0].token_ids) == 6 and llm._engine.idle
    signal.signal(signal.SIGINT, before)


def test_one_sequence_that_fails_loses_no_other_result(tmp_path):
    weights = load_file(file := write_servable_model(tmp_path, tie_word_embeddings=False) / "model.safetensors")
    weights["model.embed_tokens.weight"][5] = float("nan")
    save_file(weights, file, {"format": "pt"})
    with LLM(tmp_path, threads=1) as llm:
        broken, sound = llm.generate([[5], PROMPT], **GREEDY)
    assert (broken.finish_reason, sound.finish_reason, sound.error) == ("error", "length", None)
    assert "finite" in broken.error
    with pytest.raises(SetupError, match="closed"):
        llm.generate("Hi")


def test_a_plain_script_runs_two_ranks_without_ray_and_exits_without_closing(llm, model, tmp_path):
    script = f"""
import atexit, sys, torch
from shardline import LLM
torch.set_num_threads(3)
llm = LLM({str(model)!r}, tensor_parallel_size=2, kv_cache_tokens=256)
atexit.register(LLM({str(model)!r}, kv_cache_tokens=256).close)
print(llm.generate({PROMPT}, **{GREEDY})[0].token_ids, "ray" in sys.modules, torch.get_num_threads())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{llm.generate(PROMPT, **GREEDY)[0].token_ids} False 3\n", "")


def test_chat_takes_an_image_as_a_url_or_from_pil(llm, tmp_path):
    config = {"image_token_id": 49190, "scale_factor": 3, "vision_config": towers.SIGLIP | {"image_size": 36}}
    text_config = tiny_config("llama", vocab_size=49280).to_dict()
    config = AutoConfig.for_model("idefics3", text_config=text_config, pad_token_id=0, **config)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(towers.FAMILIES["idefics3"].pixels))
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.json":
        shutil.copy(hf_hub_download(SMOLVLM, name), tmp_path)
    (exif := Image.Exif())[0x0112] = 3
    upside_down = Image.open(io.BytesIO(saved(drawing().rotate(180), exif=exif)))
    parts = [chat_part(saved(drawing())), {"type": "image", "image": upside_down}]
    parts += [{"type": "image_pil", "image_pil": drawing(colour="green")}]
    with LLM(tmp_path, threads=1) as seeing:
        url, pil, other = seeing.chat([[user(part)] for part in parts], logprobs=True, **GREEDY)
        assert url.prompt_token_ids == other.prompt_token_ids and 49190 in url.prompt_token_ids
        assert url.logprobs == pil.logprobs != other.logprobs
        with pytest.raises(ApiError, match=r"messages\[0\].content\[0\] is damaged"):
            seeing.chat([user(chat_part(saved(drawing())[:-99]))])
        with pytest.raises(ApiError, match="a part of its own"):
            seeing.chat([user(drawing())])
    with pytest.raises(ApiError, match="this model takes no images"):
        llm.chat([user(parts[1])])
