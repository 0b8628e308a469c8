"""Texts and pairs get the tokens that transformers gives them when sentence-transformers calls it."""

import shutil
from pathlib import Path
from random import Random

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from msgspec.structs import replace
from transformers import AutoTokenizer, RobertaTokenizer, XLMRobertaTokenizer

from shardline_core.errors import ApiError
from shardline_core.served import Pooling, ServedModel
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.processing import long_texts
from shardline_router.processing.input import InputProcessor
from shardline_router.processing.pooling import PoolingProcessor
from shardline_router.processing.request import PoolingRequest

WORDS = ["the", "Cat", "unaffable", " ", "\n", "é", "日本", "🦫", "7", "...", "[SEP]", "</s>", "{document}"]
CONTEXT = 48
YES_NO = "<|im_start|>Judge.\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\nAnswer:\n"
PAIR_CHAT = (
    "{% for role in 'system', 'query', 'document' %}{% for m in messages if m.role == role %}"
    "<{{ role }}>\n{{ m.content }}<|im_end|>{% endfor %}{% endfor %}\nAnswer:"
)


@pytest.fixture(scope="module")
def word_piece():
    """Its tokenizer.json pads and cuts to 128 tokens."""
    files = ["config.json", "tokenizer*.json", "vocab.txt"]
    return Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files))


@pytest.fixture(scope="module")
def folders(word_piece, tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ("vocab.txt", "roberta", "xlm-roberta")}
    for name in "config.json", "vocab.txt":
        shutil.copy(word_piece / name, made["vocab.txt"])
    (made["vocab.txt"] / "tokenizer_config.json").write_text('{"truncation_side": "left", "do_lower_case": false}')
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    RobertaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[]).save_pretrained(made["roberta"])
    pieces = [*special, "▁", "▁the", "at", *"abcefhlntuC7."]
    XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces]).save_pretrained(made["xlm-roberta"])
    return made | {"bert": word_piece}


@pytest.fixture(scope="module")
def bert(word_piece):
    return Tokenizer.load(word_piece, [])


def prompts_of(tokenizer, given, pooling=(), **fields):
    request = PoolingRequest(prompts=tuple(given), params=tuple(f"x[{i}]" for i in range(len(given))), **fields)
    pooling = Pooling(task=request.task, dimensions=1, **dict(pooling))
    model = ServedModel(
        epoch=1, version="v1", tokenizer=tokenizer, vocab_size=49152, max_model_len=CONTEXT, pooling=pooling
    )
    return PoolingProcessor(model, request).process().prompts


def text_of(tokenizer, prompt, pooling=(), **fields):
    return tokenizer.vocabulary.spell(prompts_of(tokenizer, [prompt], pooling, **fields)[0].tokens).text


@pytest.mark.parametrize("kind", ["bert", "vocab.txt", "roberta", "xlm-roberta"])
def test_texts_and_pairs_are_tokenized_and_cut_as_in_transformers(folders, kind):
    ours, theirs, random = Tokenizer.load(folders[kind], []), AutoTokenizer.from_pretrained(folders[kind]), Random(0)
    ours.warm_up()
    for limit in [*range(6, 12), CONTEXT - 1, CONTEXT]:
        texts = [" ".join(random.choices(WORDS, k=random.randint(1, limit))) for _ in range(40)]
        pairs = list(zip(texts, [*texts[:5], *texts[:4:-1]], strict=True))
        for given in [*texts, ""], pairs:
            expected = theirs(given, truncation="longest_first", max_length=limit)
            found = prompts_of(ours, given, truncation=limit)
            assert [each.tokens for each in found] == expected["input_ids"]
            types = expected.get("token_type_ids", [[0]] * len(given))
            assert [each.pool.second for each in found] == [each.index(1) if 1 in each else 0 for each in types]


def test_a_huge_text_is_read_only_as_far_as_it_is_kept(bert, monkeypatch):
    text, sizes, encode = " " * 20_000 + "the unaffable cat " * 800_000, [], Tokenizer.encode_with_offsets
    monkeypatch.setattr(Tokenizer, "encode_with_offsets", lambda *a: sizes.append(len(a[1])) or encode(*a))
    [found] = prompts_of(bert, [text], truncation=-1)
    assert found.tokens == [*bert.encode(text[:21_000], True)[: CONTEXT - 1], 102]
    assert 0 < sum(sizes) < long_texts.WHOLE_BYTES
    with pytest.raises(ApiError, match=f"x.0. has {len(text)} characters"):
        prompts_of(bert, [text])


def test_what_just_fits_is_served_and_one_token_more_is_refused_by_its_place(bert):
    assert len(prompts_of(bert, ["a " * (CONTEXT - 2)])[0].tokens) == CONTEXT
    for given in ["a", "a " * (CONTEXT - 1)], [("a", "a"), ("a", "a " * (CONTEXT - 3))], [[5], [5] * (CONTEXT + 1)]:
        with pytest.raises(ApiError, match=f"{CONTEXT + 1} tokens.*truncate_prompt_tokens") as refusal:
            prompts_of(bert, given)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "x[1]")


def test_token_ids_get_nothing_added_and_keep_their_own_special_tokens_when_cut(bert):
    given, pooling = [[7, 8], [7, 8, 9, 10], [101, 7, 8, 9, 102]], {"default_prompt": "query: "}
    found = prompts_of(bert, given, pooling, truncation=3)
    assert [each.tokens for each in found] == [[7, 8], [7, 8, 9], [101, 7, 102]]
    found = prompts_of(bert, given, truncation=3, truncation_side="left")
    assert [each.tokens for each in found] == [[7, 8], [8, 9, 10], [101, 9, 102]]


@pytest.mark.parametrize(
    ("fields", "front"),
    [
        ({}, "usual "),
        ({"input_type": "query"}, "ask "),
        ({"input_type": "search_document"}, "tell me "),
        ({"input_type": "clustering"}, "usual "),
        ({"prompt_name": "passage", "input_type": "query"}, "tell me "),
        ({"instruction": "mine "}, "mine "),
        ({"instruction": ""}, ""),
    ],
)
def test_a_prompt_goes_in_front_and_pooling_can_leave_it_out(bert, fields, front):
    pooling = {"prompts": {"query": "ask ", "passage": "tell me "}, "default_prompt": "usual "}
    assert text_of(bert, "cat", pooling, **fields) == f"[CLS] {front}cat[SEP]"
    assert text_of(bert, ("cat", "dog"), pooling, **fields) == f"[CLS] {front}cat[SEP] dog[SEP]"
    assert prompts_of(bert, ["cat"], pooling, **fields)[0].pool.skip == 0
    [found] = prompts_of(bert, ["cat"], pooling | {"include_prompt": False}, **fields)
    assert found.pool.skip == (1 + len(front.split()) if front else 0)


def test_lower_case_spares_special_tokens(folders):
    cased = Tokenizer.load(folders["vocab.txt"], [])
    assert text_of(cased, "Cat [SEP]") == "[CLS][UNK][SEP][SEP]"
    assert text_of(cased, "Cat [SEP]", {"lower_case": True}) == "[CLS] cat[SEP][SEP]"


def test_each_text_of_a_pair_can_have_a_limit_of_its_own(bert):
    assert text_of(bert, ("a b c", "d e f"), query_tokens=2, document_tokens=1) == "[CLS] a b[SEP] d[SEP]"
    assert len(prompts_of(bert, [("a", "b " * 99)], document_tokens=4096)[0].tokens) == CONTEXT


def test_a_pair_template_is_filled_once_and_keeps_its_end_when_cut(byte_level):
    pooling = {"pair_template": YES_NO, "default_prompt": "Find it"}
    whole = YES_NO.format(instruction="Find it", query="{document}?", document="cat dog")
    assert text_of(byte_level, ("{document}?", "cat dog"), pooling) == whole
    assert text_of(byte_level, (whole[:40], whole[40:]), pooling) == whole
    assert text_of(byte_level, ("{document}?", "cat dog"), pooling, document_tokens=1) == whole.replace(" dog", "")
    for pair in ("Who?", "cat " * 99), ("cat " * 99_999, "dog"):
        [found] = prompts_of(byte_level, [pair], pooling, truncation=-1, instruction="Mine")
        text = byte_level.vocabulary.spell(found.tokens).text
        assert len(found.tokens) == CONTEXT and ": Mine\n" in text and text.endswith(" cat<|im_end|>\nAnswer:\n")


def test_a_chat_template_that_knows_only_queries_and_documents_loads_and_writes_pairs(byte_level_folder):
    tokenizer, pooling = Tokenizer.load(byte_level_folder, [], PAIR_CHAT), {"chat": True}
    tokenizer.warm_up()
    written = "<system>\nMine<|im_end|><query>\nWho?<|im_end|><document>\ncat<|im_end|>Answer:"
    assert text_of(tokenizer, ("Who?", "cat"), pooling, instruction="Mine") == written
    assert text_of(tokenizer, ("Who?", "cat " * 99), pooling, truncation=-1).endswith(" cat<|im_end|>Answer:")


def test_an_embedder_that_was_trained_on_chats_gets_a_user_turn(byte_level):
    written = "<|im_start|>system\nMine<|im_end|>\n<|im_start|>user\ncat<|im_end|>\n"
    assert text_of(byte_level, "cat", {"chat": True}, instruction="Mine") == written


def test_word_pieces_are_detokenized_into_words(bert, served):
    processor = InputProcessor(replace(served(), tokenizer=bert))
    assert processor.detokenize(processor.tokenize("the unaffable cat", "x", False), "x") == "the unaffable cat"
