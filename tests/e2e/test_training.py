"""A trainer's use of a real server: pauses, changes under open requests, and the routes that trainers call on vLLM."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM
from trl.generation import vllm_client
from trl.generation.async_vllm_client import AsyncVLLMClient

from adapters import PeftOracle, write_adapter
from broadcasting import FileCommunicator, build_stand_in, open_store, send, update_info
from serving import Server, wait_until
from shardline import OperationError
from shardline_workers.lora import adapter
from traffic import short_of_memory

PROMPT = list(range(300, 340))


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    flags = ["--device", "cpu", "--dtype", "float32", "--trainer-routes", "--trainer-port", 0]
    with Server(
        long_model, *flags, api_key="an-api-key", env=build_stand_in(tmp_path_factory.mktemp("nccl"))
    ) as running:
        running.trainer_url = running.wait_for_log(r"trainer routes are at (\S+)")[1]
        yield running


@pytest.fixture(scope="module")
def models(long_model, tmp_path_factory):
    """The served model, and one that has been trained and written to a folder."""
    first, second = (AutoModelForCausalLM.from_pretrained(long_model, dtype=torch.float32) for _ in range(2))
    torch.manual_seed(1)
    for weight in second.requires_grad_(False).parameters():
        weight += torch.randn_like(weight) * weight.std() / 4
    second.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    second.folder = folder
    return first.requires_grad_(False), second


def expected(model, prompt, tokens, temperature=1.0):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


def post(server, path, status=200, **body):
    response = requests.post(server.trainer_url + path, json=body)
    assert response.status_code == status, response.text
    return response.json()


def complete(server, **fields):
    extra = {"ignore_eos": True, "return_token_ids": True}
    return server.client.completions.create(
        model=server.model, prompt=PROMPT, seed=1, logprobs=0, extra_body=extra, **fields
    )


def drawn(stream):
    """Yields each token with its logprob, and the version that its chunk names."""
    for chunk in stream:
        [choice] = chunk.choices
        for token, logprob in zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True):
            yield token, logprob, chunk.system_fingerprint


def generated(server):
    return server.status()["keys"][0]["generated_tokens"]


def test_a_pause_stops_every_request_through_a_sleep_and_changes_no_answer(server):
    with complete(server, max_tokens=100_000, stream=True) as stream, ThreadPoolExecutor() as pool:
        assert server.admin.pause().kind == "pause"
        wait_until(lambda: not server.status()["replicas"][0]["running"])
        count = generated(server)
        server.admin.sleep()
        server.admin.wake()
        later = pool.submit(complete, server, max_tokens=count + 20)
        wait_until(lambda: server.status()["waiting_requests"] == 2)
        assert server.status()["paused"] and generated(server) == count
        server.admin.resume()
        paused = [logprob for _, logprob, _ in islice(drawn(stream), count + 20)]
    assert paused == later.result().choices[0].logprobs.token_logprobs


@pytest.mark.parametrize("drains", [False, True])
def test_an_open_request_continues_under_new_weights_and_after_a_rollback(server, models, drains):
    with short_of_memory(server) if drains else contextlib.nullcontext():
        before = generated(server)
        with complete(server, max_tokens=100_000, stream=True) as stream:
            server.admin.pause()
            if drains:
                with pytest.raises(OperationError, match="paused with 1 open request"):
                    server.admin.load(models[1].folder)
            change = server.admin.load(models[1].folder, in_flight="continue")
            server.admin.resume()
            tokens, count = drawn(stream), generated(server) - before
            seen = list(islice(tokens, count + 10))
            server.admin.rollback(in_flight="continue")
            assert next(each for each in tokens if each[2] == change.previous_version)
            assert not server.status()["retired"]
    assert [version for version, _ in groupby(each[2] for each in seen)] == [change.previous_version, change.version]
    old, new = (expected(model, PROMPT, [each[0] for each in seen]) for model in models)
    wanted = [new[i] if each[2] == change.version else old[i] for i, each in enumerate(seen)]
    assert [each[1] for each in seen] == pytest.approx(wanted, abs=1e-4)


def test_an_update_spares_the_weights_of_an_open_request_unless_it_is_to_continue(server, models):
    def update(model, **change):
        done = server.admin.update_weights(model.named_parameters(), **change)
        return done.version, done.results[0]["in_place"]

    first, _ = update(models[1])
    with complete(server, max_tokens=100_000, stream=True) as stream:
        second, in_place = update(models[0], in_flight="continue")
        assert in_place
        tokens, seen = drawn(stream), []
        while not seen or seen[-1][2] != second:
            seen.append(next(tokens))
        assert not update(models[0])[1]
        assert [each["version"] for each in server.status()["retired"]] == [second]
    assert seen[0][2] == first
    wanted = expected(models[0], PROMPT, [each[0] for each in seen])[-1]
    assert seen[-1][1] == pytest.approx(wanted, abs=1e-4)


def test_prime_rls_calls_generate_score_and_load_a_folder(server, models):
    def check(model):
        sampling = {"temperature": 0.7, "max_tokens": 6, "logprobs": 1, "prompt_logprobs": 1, "ignore_eos": True}
        reply = post(server, "/inference/v1/generate", token_ids=PROMPT, sampling_params=sampling, cache_salt="1")
        [choice], version = reply["choices"], server.status()["version"]
        tokens, entries = choice["token_ids"], choice["logprobs"]["content"]
        assert [(each["token_id"], each["token"]) for each in entries] == [(id, f"token_id:{id}") for id in tokens]
        assert [each["logprob"] for each in entries] == pytest.approx(expected(model, PROMPT, tokens, 0.7), abs=1e-4)
        scores = [each[str(id)]["logprob"] for id, each in zip(PROMPT[1:], reply["prompt_logprobs"][1:], strict=True)]
        assert scores == pytest.approx(expected(model, PROMPT[:1], PROMPT[1:]), abs=1e-4)
        assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 6}]

    check(models[0])
    post(server, "/pause?mode=keep&clear_cache=false")
    assert requests.get(f"{server.trainer_url}/is_paused").json() == {"is_paused": True}
    assert "absent" in post(server, "/update_weights", 400, weight_dir="/absent")["error"]["message"]
    post(server, "/update_weights", weight_dir=str(models[1].folder), weight_version=1)
    post(server, "/resume")
    check(models[1])
    assert server.admin.operations()[-1].user == "trainer"
    server.admin.rollback()


def test_the_trainer_routes_are_on_their_own_port_only_and_refuse_what_they_cannot_do(server):
    key = {"Authorization": f"Bearer {server.api_key}"}
    assert "--trainer-routes" in requests.post(f"{server.url}/update_weights", headers=key).text
    assert requests.post(f"{server.url}/pause", headers=key).status_code == 404
    assert server.trainer_url.startswith("http://127.0.0.1:")
    for path in ("/admin/sleep", "/admin/chat", "/v1/responses"):
        post(server, path, 404)
    assert requests.post(f"{server.trainer_url}/pause", headers={"Origin": "http://127.0.0.1"}).status_code == 403
    assert "pickles" in post(server, "/init_broadcaster", 400)["error"]["message"]
    for path, body, param in (
        ("/pause?mode=abort", {}, "mode"),
        ("/update_weights", {"weight_dir": None}, "weight_dir"),
        ("/load_lora_adapter", {"lora_name": "a"}, "lora_path"),
        ("/inference/v1/generate", {"token_ids": [1 << 30]}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": [1], "features": {"kwargs_data": {}}}, "features"),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"temperature": -1}}, "temperature"),
    ):
        assert post(server, path, 400, **body)["error"]["param"] == param
    assert not server.status()["paused"]


def test_broadcast_weights_serve_once_finished_and_a_failed_update_changes_nothing(server, models, tmp_path):
    assert "init_weight_transfer_engine" in post(server, "/start_weight_update", 409)["error"]["message"]
    communicator, tensors = FileCommunicator(tmp_path / "nccl"), dict(models[1].named_parameters())
    _store, init_info = open_store(communicator.unique_id, packed=True)
    trainer, first = AsyncVLLMClient(server.trainer_url), server.status()["version"]
    assert trainer.get_server_info()["weight_transfer_config"] and trainer.get_world_size() == 1
    trainer.init_weight_transfer_engine(init_info)
    trainer.pause()
    trainer.start_weight_update()
    send(communicator, init_info, tensors)
    trainer.update_weights(update_info(tensors))
    assert server.status()["version"] == first
    trainer.finish_weight_update()
    trainer.resume()

    trainer.start_weight_update()
    assert post(server, "/update_weights", 400, update_info={"ipc_handles_pickled": "gAQu"})
    assert "NCCL failed" in post(server, "/update_weights", 409, update_info={})["error"]["message"]  # nothing was sent
    post(server, "/finish_weight_update", 409)
    [choice] = complete(server, max_tokens=4).choices
    assert choice.logprobs.token_logprobs == pytest.approx(expected(models[1], PROMPT, choice.token_ids), abs=1e-4)
    assert server.admin.rollback().version == first


def test_trls_client_generates_scores_and_swaps_adapters(server, models, long_model, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # it needs vLLM only for NCCL
    trl = vllm_client.VLLMClient(server.trainer_url)
    prompts = [PROMPT, PROMPT[:9]]
    made = trl.generate(prompts, n=2, temperature=0.7, max_tokens=5)
    assert made["prompt_ids"] == prompts
    for index, (tokens, logprobs) in enumerate(zip(made["completion_ids"], made["logprobs"], strict=True)):
        assert [x for [x] in logprobs] == pytest.approx(expected(models[0], prompts[index // 2], tokens, 0.7), abs=1e-4)
    by_ids = trl.generate(prompts[:1], features=[None], temperature=0.7, max_tokens=5)  # /inference/v1/generate
    chat = trl.chat([[{"role": "user", "content": "Hello"}]], temperature=0.7, max_tokens=5)
    for each in (by_ids, chat):
        wanted = expected(models[0], each["prompt_ids"][0], each["completion_ids"][0], 0.7)
        assert [x for [x] in each["logprobs"][0]] == pytest.approx(wanted, abs=1e-4)
    [scores] = trl.get_sequence_logprobs([PROMPT], [30], top_logprobs=3)["actual_logprobs"]
    assert [x for [x] in scores] == pytest.approx(expected(models[0], PROMPT[:30], PROMPT[30:]), abs=1e-4)
    trl.reset_prefix_cache()
    trl.reset_encoder_cache()

    limits = {"max_loras": adapter.MAX_ADAPTERS, "max_lora_rank": adapter.MAX_RANK}
    assert trl.get_server_info()["lora_config"] == limits
    trl.unload_lora_adapter("policy")
    trl.load_lora_adapter("policy", str(write_adapter(tmp_path, long_model)))
    trl.model = "policy"
    made = trl.generate([PROMPT], max_tokens=5)
    wanted = PeftOracle(long_model, tmp_path).logprobs(PROMPT + made["completion_ids"][0])[len(PROMPT) - 1 :]
    assert [x for [x] in made["logprobs"][0]] == pytest.approx(wanted, abs=1e-4)
    trl.unload_lora_adapter("policy")
    assert not server.status()["adapters"]
