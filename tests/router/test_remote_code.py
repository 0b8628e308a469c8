"""Checkpoints whose tokenizer or chat template is Python are served without it."""

import base64
import json
import shutil

import pytest
from transformers import AutoTokenizer

from shardline_core.errors import SetupError
from shardline_core.tokenizer.conversation import Conversation, Message, Tool, ToolCall
from shardline_core.tokenizer.template import TemplateError
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_router.processing.tools.round_trip import find_fault

WORDS = ["ab", "Ab", "bA", "12", "123", "1234", "'s", "ab's", " ab", "中", "中中", "中a"]


def test_kimis_tiktoken_file_is_cut_by_its_own_pattern_and_keeps_its_ids(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), "中".encode()[:2], *map(str.encode, WORDS)]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    first = len(pieces)
    added = {first + 1: {"content": "[EOS]", "special": True}, first + 4: {"content": "<think>", "special": False}}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]", "tokenizer_class": "TikTokenTokenizer"}
    (path := tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="is read only for Kimi"):
        Tokenizer.load(tmp_path, [])
    path.write_text(json.dumps(config | {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}))
    tokenizer = Tokenizer.load(tmp_path, [])
    words = ["ab", "Ab", "123", "4", "ab's", " ab", "中中", "a"]
    expected = [*(pieces.index(word.encode()) for word in words), first + 4, first + 1]
    prompt = tokenizer.render(Conversation((Message("user", "".join(words) + "<think>"),)))
    assert tokenizer.encode(prompt, True) == expected and tokenizer.end_tokens == {first + 1}
    assert list(map(tokenizer.vocabulary.is_special, expected[-2:])) == [False, True]


def test_deepseek_3_2_chats_with_no_template_of_its_own(sentencepiece_folder, tmp_path):
    shutil.copytree(sentencepiece_folder, tmp_path, dirs_exist_ok=True)
    pretrained = AutoTokenizer.from_pretrained(tmp_path)
    pretrained.add_tokens(["\uff5cDSML\uff5c"])
    pretrained.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    asked = Conversation((Message("system", "S"), Message("user", "Q")))
    with pytest.raises(TemplateError, match="no chat template"):
        Tokenizer.load(tmp_path, []).render(asked)
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    tokenizer = Tokenizer.load(tmp_path, [])
    assert tokenizer.render(asked).replace("\uff5c", "|") == "<s>S<|User|>Q<|Assistant|></think>"
    assert find_fault(tokenizer) is None
    call = Message("assistant", "", reasoning="new", tool_calls=(ToolCall("1", "get", '{"a": "b", "c": [1]}'),))
    old = Message("user", "P"), Message("assistant", "A", reasoning="old"), Message("user", "Q")
    chat = Conversation(
        (*old, call, Message("tool", "R", tool_call_id="1")),
        tools=(Tool("get", "", {}),),
        variables={"enable_thinking": True},
    )
    head, _, rest = tokenizer.render(chat).replace("\uff5c", "|").partition("\n\nP")
    assert '"name": "get"' in head
    assert rest == (
        "<|Assistant|></think>A</s><|User|>Q<|Assistant|><think>new</think>\n\n<|DSML|function_calls>\n"
        '<|DSML|invoke name="get">\n<|DSML|parameter name="a" string="true">b</|DSML|parameter>\n'
        '<|DSML|parameter name="c" string="false">[1]</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|function_calls></s>'
        "\n\n<function_results>\n<result>R</result>\n</function_results>\n\n<think>"
    )
