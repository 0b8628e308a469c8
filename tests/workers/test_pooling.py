"""Embeddings and scores, against transformers and sentence-transformers."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from msgspec.structs import replace
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from encoders import ENCODERS, PoolingReplica, prompts, write_modules, write_pooling_model
from replicas import make_spec
from shardline_cluster.model.conversion import convert_model
from shardline_cluster.model.resolve import resolve_model
from shardline_core.errors import SetupError
from shardline_core.messages import Cancel, Pool, Sampling, Submit
from shardline_core.settings import ModelSettings
from shardline_kernels.backends import available_backends
from shardline_workers.models.families import FAMILIES
from tiny import SMOL, SMOL_VOCABULARY

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROMPTS = prompts(1, 7, 16, 33, 290)  # the last crosses a span of attention
TEXTS = ["", "Why does ice float?", "Ünïcödé, 中文 and 🙂.", "The harbour town grew around a salt market. " * 25]
ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def resolve(model, **flags):
    return resolve_model(ModelSettings(model=str(model), **flags))


@torch.no_grad()
def states(model, prompt):
    return model.base_model(torch.tensor([prompt])).last_hidden_state[0].numpy()


def add_tokenizer(folder, source=MINILM):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(source, name), folder)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    write_pooling_model(folder := tmp_path_factory.mktemp("bert"))
    return folder


def test_every_encoder_has_a_test_model():
    assert ENCODERS.keys() == {name for name, family in FAMILIES.items() if family.encoder}


@pytest.mark.parametrize("name", [MINILM, E5])
def test_real_embeddings_match_sentence_transformers_and_are_the_same_alone(name):
    theirs = SentenceTransformer(name, device="cpu")
    tokens = theirs.tokenizer(TEXTS).input_ids
    with PoolingReplica(name, threads=2) as replica:
        assert replica.spec.max_model_len == theirs.max_seq_length
        assert_close(ours := replica.pool(tokens), theirs.encode(TEXTS))
        assert np.array_equal(ours[1:2], replica.pool(tokens[1:2]))


def test_real_scores_match_sentence_transformers():
    theirs, pairs = CrossEncoder(RERANKER, device="cpu"), [(TEXTS[1], text) for text in (*TEXTS[1:], "Ice is light.")]
    encoded = [theirs.tokenizer(*pair) for pair in pairs]
    with PoolingReplica(RERANKER) as replica:
        ours = replica.pool(
            [each.input_ids for each in encoded], [Pool(each.token_type_ids.index(1)) for each in encoded]
        )
    assert_close(ours[:, 0], theirs.predict(pairs))


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_embeds_as_in_transformers_on_every_back_end(tmp_path, family):
    model = write_pooling_model(tmp_path, family, AutoModelForMaskedLM)
    texts = [*PROMPTS, [5, 1, 1, 6, 1]]  # RoBERTa counts no position for its padding token
    expected = [states(model, prompt).mean(0) for prompt in texts]
    for backend in available_backends():
        with PoolingReplica(tmp_path, backend=backend) as replica:
            assert_close(replica.pool(texts), expected)


@pytest.mark.parametrize(("family", "tp"), [("bert", 1), ("xlm-roberta", 4), ("modernbert", 7), ("qwen3", 2)])
def test_a_classifier_scores_as_in_transformers_at_any_tp_size(tmp_path, family, tp):
    model = write_pooling_model(tmp_path, family, AutoModelForSequenceClassification)

    @torch.no_grad()
    def logits(prompt):
        types = {"token_type_ids": (torch.arange(len(prompt)) >= 4).long()[None]} if family == "bert" else {}
        return model(torch.tensor([prompt]), **types).logits[0]

    expected = torch.stack([logits(prompt) for prompt in PROMPTS])
    with PoolingReplica(tmp_path, tp=tp) as replica:
        assert_close(replica.pool(PROMPTS, second=4, activation=False), expected)
        assert_close(replica.pool(PROMPTS, second=4), expected.sigmoid())


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "lfm2"])
def test_any_decoder_embeds_with_its_last_token_and_reuses_a_prefix(tmp_path, family):
    model = write_pooling_model(tmp_path, family, AutoModelForCausalLM)
    with PoolingReplica(tmp_path, task="embed", step_tokens=100) as replica:
        assert_close(ours := replica.pool(PROMPTS), [states(model, prompt)[-1] for prompt in PROMPTS])
        replica.submit(PROMPTS[-1])
        [again] = replica.outputs()
    assert again.cached_tokens > 250
    assert again.vector == ours[-1].tobytes()


@pytest.mark.parametrize(("family", "scheme"), [("bert", "none"), ("modernbert", "int8"), ("qwen3", "int4-32")])
def test_a_vector_has_the_same_bits_in_any_batch_chunks_and_threads(tmp_path, family, scheme):
    write_pooling_model(tmp_path, family)
    write_modules(tmp_path, Pooling={"pooling_mode": ALL_MODES}, Normalize=None)
    texts = PROMPTS + prompts(*range(2, 90, 7), seed=1)
    with PoolingReplica(tmp_path, quantize=scheme) as replica:
        alone = np.vstack([replica.pool([prompt], skip=len(prompt) // 3) for prompt in texts])
        for threads, step_tokens in ((1, 512), (3, 300), (2, 37)):
            replica.runners[0].tune(threads, False)
            replica.restart(replace(replica.spec, step_tokens=step_tokens))
            assert np.array_equal(replica.pool(texts, [Pool(skip=len(prompt) // 3) for prompt in texts]), alone)


@pytest.mark.parametrize("modes", [ALL_MODES, ["cls"]])
def test_sentence_transformers_modules_and_prompts_apply_and_travel_with_a_save(tmp_path, modes):
    write_pooling_model(tmp_path / "base", vocab_size=30522)
    add_tokenizer(tmp_path / "base")
    stages = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=300),
        modules.Pooling(72, modes, include_prompt=False),
        modules.Normalize(),
        modules.Dense(72 * len(modes), 40, use_residual=True),
        modules.LayerNorm(40),
        modules.Dense(40, 24, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    theirs = SentenceTransformer(
        modules=stages, prompts={"query": "find this: "}, default_prompt_name="query", device="cpu"
    )
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    convert_model(model := resolve(tmp_path / "model", tp=2), str(tmp_path / "save"), "safetensors", None, False)
    assert (model.pooling.dimensions, model.pooling.default_prompt) == (24, "find this: ")
    assert not model.pooling.include_prompt
    assert resolve(tmp_path / "save").pooling == model.pooling
    tokens = theirs.tokenizer([f"find this: {text}" for text in TEXTS[1:]]).input_ids
    for source in ("model", "save"):
        with PoolingReplica(tmp_path / source) as replica:
            assert replica.spec.max_model_len == 300
            assert_close(replica.pool(tokens, skip=4), theirs.encode(TEXTS[1:]))
            short = theirs.encode(TEXTS[1:], truncate_dim=10, normalize_embeddings=True)
            assert_close(replica.pool(tokens, skip=4, dimensions=10), short)


def test_a_language_model_reranks_by_yes_and_no_and_its_save_remembers_the_task(tmp_path):
    model = write_pooling_model(tmp_path / "model", "qwen3", AutoModelForCausalLM, vocab_size=SMOL_VOCABULARY)
    add_tokenizer(tmp_path / "model", SMOL)
    vocabulary = json.loads((tmp_path / "model/tokenizer.json").read_text())["model"]["vocab"]
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS[:4]])
    expected = logits[:, [vocabulary["yes"], vocabulary["no"]]].softmax(-1)[:, :1]
    convert_model(resolve(tmp_path / "model", task="rerank"), str(tmp_path / "save"), "safetensors", None, False)
    assert "<Document>: {document}" in resolve(tmp_path / "save").pooling.pair_template
    with PoolingReplica(tmp_path / "save", tp=2) as replica:
        assert_close(replica.pool(PROMPTS[:4]), expected)
    write_modules(tmp_path / "model", LogitScore={"true_token_id": 7})
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    (tmp_path / "model/config_sentence_transformers.json").write_text("\ufeff" + json.dumps(settings))
    with PoolingReplica(tmp_path / "model") as replica:
        assert_close(replica.pool(PROMPTS[:4]), logits[:, 7:8])


def test_a_quantized_reranker_is_close_and_its_save_has_the_same_bits(tmp_path):
    write_pooling_model(tmp_path / "model", "roberta", AutoModelForSequenceClassification)
    convert_model(resolve(tmp_path / "model", quantize="auto", tp=3), str(tmp_path / "save"), "tensorizer", None, False)
    scores = []
    for source, scheme in (("model", "none"), ("model", "int8"), ("save", "none")):
        with PoolingReplica(tmp_path / source, quantize=scheme) as replica:
            scores.append(replica.pool(PROMPTS, activation=False))
    assert 0 < np.abs(scores[1] - scores[0]).max() < 0.05
    assert np.array_equal(scores[1], scores[2])


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_a_stored_save_still_opens(tmp_path, name):
    """These are never written again. They pin the names of tensors and files, and the results are transformers'."""
    with tarfile.open(Path(__file__).with_name("pooling-saves.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with PoolingReplica(tmp_path / name) as replica:
        assert_close(replica.pool([[5, 9, 3, 7]])[0], json.loads((tmp_path / "expected.json").read_text())[name])


def test_a_step_packs_many_requests_and_a_newcomer_does_not_wait_for_bulk_work(bert):
    with PoolingReplica(bert, step_tokens=200) as replica:
        for request in (1, 2, 3):
            for prompt in prompts(*[100] * 20):
                replica.submit(prompt, request=request)
        assert len(replica.engine.step().outputs) == 2
        replica.engine.step()
        late = replica.submit(PROMPTS[1], request=4)
        assert late in [output.id for _ in range(2) for output in replica.engine.step().outputs]
        short = [replica.submit(prompt, key="other") for prompt in prompts(*[10] * 50)]
        replica.engine.handle(Cancel(short[0]))
        served = [output.id for _ in range(4) for output in replica.engine.step().outputs]
        ours = len({*served} & {*short})
        assert abs(10 * ours - 100 * (len(served) - ours)) <= 110  # keys get equal tokens, not equal texts
        assert short[0] not in served


def test_a_bad_sequence_fails_alone(bert):
    with PoolingReplica(bert) as replica:
        replica.engine.handle(Submit(-1, [3], Sampling(max_tokens=1)))
        for prompt in ([], [3] * 321, [3] * 320):
            replica.submit(prompt)
        errors = [output.error for output in replica.outputs()]
    assert errors == ["its model's task is embed", *["its model takes from 1 to 320 tokens"] * 2, None]


def test_flags_that_are_meant_for_a_chat_model_leave_an_encoder_as_it_is(bert):
    plain = make_spec(bert)
    flagged = make_spec(bert, max_model_len=4096, kv_cache_tokens=16, speculate="self")
    assert replace(flagged, weights=plain.weights) == plain
    assert make_spec(bert, max_model_len=100).max_model_len == 100


@pytest.mark.parametrize(
    ("own", "flags", "message"),
    [
        ({}, {"task": "generate"}, "cannot generate text"),
        ({}, {"task": "rerank"}, "no head that gives one score"),
        ({}, {"model_impl": "transformers"}, "eager runner cannot embed"),
        ({}, {"hf_overrides": {"architectures": ["BertForSequenceClassification"]}}, "classifier with 2 labels"),
        ({}, {"hf_overrides": {"model_type": "mpnet", "architectures": ["MPNetModel"]}}, "MPNetModel cannot embed"),
        ({"Pooling": {"pooling_mode": "median"}}, {}, "pooling mode 'median'"),
        ({"Pooling": None}, {}, "lacks 1_Pooling/config.json"),
        ({"Pooling": {}, "LSTM": {}}, {}, "the module .*LSTM"),
        ({"Pooling": {}, "Dense": {"in_features": 72, "out_features": 8}}, {}, "2_Dense/model.safetensors .* missing"),
        ({"Pooling": {}, "../Dense": None}, {}, "modules.json .* is not valid"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(bert, tmp_path, own, flags, message):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    if own:
        write_modules(tmp_path, **own)
    with pytest.raises(SetupError, match=message):
        resolve(tmp_path, **flags)


def test_a_model_cannot_replace_one_of_another_task(bert, tmp_path):
    write_pooling_model(tmp_path, "bert", AutoModelForSequenceClassification)
    with pytest.raises(SetupError, match="is rerank, and the served model's is embed"):
        resolve_model(ModelSettings(model=str(tmp_path)), replaced=resolve(bert))
