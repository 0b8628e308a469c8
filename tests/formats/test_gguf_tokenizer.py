"""A tokenizer that is built from a GGUF file's vocabulary, against the one that the vocabulary came from."""

import inspect
import io
import json

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from ggufs import write_gguf
from saving import Shards, resolve
from shardline_core.errors import SetupError
from shardline_core.tokenizer.tokenizer import Tokenizer
from tiny import write_servable_model

TEXTS = ["Hello,  wörld!\r\n\n\t 12345.6 it's 日本語 🦙 ", " a", inspect.getsource(json.decoder)]


def test_byte_level_bpe_and_the_chat_template_come_from_the_file_and_go_into_a_save(tmp_path):
    source = write_servable_model(tmp_path / "source", hidden_size=8, num_attention_heads=2, num_key_value_heads=1)
    write_gguf(source, file := source / "model.gguf", keys={"tokenizer.chat_template.tool_use": "with tools"})
    theirs, chat = AutoTokenizer.from_pretrained(source), [{"role": "user", "content": "Hi"}]
    published = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    (source / "tokenizer.json").write_text("another model's")
    model = resolve(Shards(file).save(tmp_path / "save"))
    ours = AutoTokenizer.from_pretrained(model.tokenizer_folder)
    for text in [*TEXTS, "<|im_start|>user\nHi<|im_end|>"]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert ours.encode("a  1") == published.encode("a  1").ids  # digits are split off before spaces are
    assert ours.apply_chat_template(chat, tokenize=False) == theirs.apply_chat_template(chat, tokenize=False)
    assert (ours.chat_template["tool_use"], model.end_tokens) == ("with tools", (0, 2))


def test_sentencepiece_is_rebuilt_from_its_scores(plain, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[2].splitlines()),
        model_writer=(stored := io.BytesIO()),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        num_threads=1,
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue()), range(700)
    own = {"model": "llama", "tokens": list(map(theirs.id_to_piece, ids)), "scores": list(map(theirs.get_score, ids))}
    own |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * 441, "bos_token_id": 1, "eos_token_id": 2}
    write_gguf(plain, file := tmp_path / "m.gguf", keys={f"tokenizer.ggml.{key}": value for key, value in own.items()})
    model = resolve(plain, tokenizer=str(file))
    ours = Tokenizer.load(model.tokenizer_folder, ())
    for text in TEXTS:
        assert ours.encode(text, True) == theirs.encode(text, add_bos=True)
    assert ours.end_tokens == {2}


def test_an_unknown_pre_tokenizer_is_refused_unless_a_tokenizer_is_named(plain, tmp_path):
    own = {"model": "gpt2", "pre": "novel", "tokens": ["a"]}
    write_gguf(plain, file := tmp_path / "m.gguf", keys={f"tokenizer.ggml.{key}": value for key, value in own.items()})
    with pytest.raises(SetupError, match=r"pre-tokenizer 'novel' is not one of .* Pass --tokenizer"):
        resolve(file)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "tokenizer.json").write_text("{}")
    assert resolve(file, tokenizer=str(tmp_path / "other")).files["tokenizer.json"] == b"{}"


def test_the_tokens_that_a_file_suppresses_are_kept_in_a_save(tmp_path):
    source = write_servable_model(tmp_path / "source", hidden_size=8, num_attention_heads=2, num_key_value_heads=1)
    write_gguf(source, file := source / "model.gguf", keys={"tokenizer.ggml.suppress_tokens": [9, 7]})
    assert resolve(Shards(file).save(tmp_path / "save")).suppressed_tokens == (7, 9)
