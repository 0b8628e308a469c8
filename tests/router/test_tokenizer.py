import codecs
import json
import pickle
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from shardline_core.errors import SetupError
from shardline_core.tokenizer.conversation import Conversation, Message
from shardline_core.tokenizer.template import TemplateError
from shardline_core.tokenizer.tokenizer import Tokenizer

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
texts = st.lists(st.sampled_from(["the", " cat", " ", "  ", "\n", "é", "日本", "🙂", "7", ".", "a"]), min_size=1).map(
    "".join
)


def chat(*messages):
    return Conversation(tuple(Message(role, content) for role, content in messages))


@pytest.fixture
def folder(sentencepiece_folder, tmp_path):
    return shutil.copytree(sentencepiece_folder, tmp_path / "copy")


def test_every_token_decodes_as_transformers_decodes_it(byte_level, byte_level_folder):
    reference = AutoTokenizer.from_pretrained(byte_level_folder).backend_tokenizer
    for token in range(reference.get_vocab_size()):
        assert byte_level.vocabulary.bytes_of(token).decode(errors="replace") == reference.decode([token], False)


@pytest.mark.parametrize("split_special_tokens", [False, True])
@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_a_published_tokenizer_encodes_and_renders_as_transformers_does(request, kind, split_special_tokens):
    folder = request.getfixturevalue(f"{kind}_folder")
    reference = AutoTokenizer.from_pretrained(folder, split_special_tokens=split_special_tokens)
    sent = pickle.dumps(Tokenizer.wrap(reference, []))
    published, messages = pickle.loads(sent), [("system", " Be brief.\n"), ("user", "the  cat, é 日本 🙂")]
    as_dicts = [{"role": role, "content": content} for role, content in messages]
    prompt = reference.apply_chat_template(as_dicts, tokenize=False, add_generation_prompt=True)
    assert published.render(chat(*messages)) == prompt
    assert published.encode(prompt, True) == reference.encode(prompt)
    assert pickle.loads(sent) is published


@quick
@given(texts)
def test_spelling_undoes_encoding(tokenizer, text):
    assert tokenizer.vocabulary.spell(tokenizer.encode(text, False)).text == text


@quick
@given(texts)
def test_a_prompt_has_the_same_offsets_as_text_and_as_tokens(tokenizer, text):
    tokens, spelling = tokenizer.encode_with_offsets(text)
    plain = tokenizer.encode(text, False)
    added = len(tokens) - len(plain)
    assert tokens == tokenizer.encode(text, True)
    assert spelling.text == text
    assert spelling.offsets == [0] * added + tokenizer.vocabulary.spell(plain).offsets


def test_offsets_leave_out_the_bos_and_the_added_space(sentencepiece):
    tokens, spelling = sentencepiece.encode_with_offsets("the cat")
    assert [sentencepiece.vocabulary.label(token) for token in tokens] == ["<s>", " the", " cat"]
    assert spelling.offsets == [0, 0, 3]


def test_parts_of_characters_and_padding_ids_have_distinct_labels(sentencepiece):
    labels = [sentencepiece.vocabulary.label(token) for token in (3 + 0xE2, 3 + 0x80, 5000, 5001)]
    assert labels == ["bytes:\\xe2", "bytes:\\x80", "token_id:5000", "token_id:5001"]
    assert sentencepiece.vocabulary.bytes_of(5000) == b""


def test_end_tokens_join_the_configs_and_the_tokenizers_own(sentencepiece_folder):
    assert Tokenizer.load(sentencepiece_folder, [7]).end_tokens == {2, 7}


def test_developer_is_system_to_a_template_that_does_not_know_it(byte_level):
    assert byte_level.render(chat(("developer", "Be brief."))) == byte_level.render(chat(("system", "Be brief.")))


def test_a_system_message_that_a_template_refuses_stays_in_place_as_a_user_turn(sentencepiece):
    assert sentencepiece.render(chat(("user", "a"), ("system", "b"))) == "<s>[user] a[user] b[assistant]"


@pytest.mark.parametrize("label", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_byte_level_text_is_cut_as_tokenizer_json_says_whatever_its_label(byte_level_folder, tmp_path, label):
    shutil.copy(byte_level_folder / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": label}))
    tokenizer, text = Tokenizer.load(tmp_path, []), "a  1 e\u0301 (x)\n\n    2023<|im_end|>"
    tokens = tokenizer.encode(text, False)
    assert tokens == tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert tokenizer.vocabulary.spell(tokens).text == text


def test_a_tokenizer_that_loses_spaces_is_refused(folder):
    path = folder / "tokenizer.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"normalizer": None, "pre_tokenizer": {"type": "Whitespace"}})
    )
    with pytest.raises(SetupError, match="it turns 'a a' into 'aa'"):
        Tokenizer.load(folder, [])


def test_a_missing_template_points_to_completions(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(TemplateError, match="no chat template"):
        Tokenizer.load(folder, []).render(chat(("user", "a")))


def test_files_with_byte_order_marks_load(folder, sentencepiece):
    for path in folder.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    marked = Tokenizer.load(folder, [])
    assert marked.encode("the cat", True) == sentencepiece.encode("the cat", True)
    assert marked.render(chat(("user", "a"))) == sentencepiece.render(chat(("user", "a")))


def test_truncation_saved_in_the_file_is_not_applied(folder):
    path = folder / "tokenizer.json"
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": truncation}))
    assert len(Tokenizer.load(folder, []).encode("the cat the cat", False)) == 4


def test_a_folder_with_only_a_config_asks_for_a_tokenizer(byte_level_folder, tmp_path):
    shutil.copy(byte_level_folder / "config.json", tmp_path)
    with pytest.raises(SetupError, match="--tokenizer"):
        Tokenizer.load(tmp_path, [])


def test_a_damaged_file_is_reported_in_one_line(folder):
    (folder / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(SetupError, match="Cannot load the tokenizer") as caught:
        Tokenizer.load(folder, [])
    assert "\n" not in str(caught.value)


def test_a_folders_code_is_neither_run_nor_offered(folder, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(ran)!r}, 'w')")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("asked whether to run the code"))
    with pytest.raises(SetupError, match="custom code"):
        Tokenizer.load(folder, [])
    assert not ran.exists()
