"""A hybrid model's answer about an image outlives a rank, and every change of its weights."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from photos import chat_part, text, user
from serving import Server
from towers import IMAGE, picture, write_model

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text or '<|image_pad|>' }}{% endfor %}{% endif %}\n{% endfor %}"
)


def write_tokenizer(folder):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"<{number}>" for number in range(len(pieces), IMAGE)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|image_pad|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def scores(server, tokens=8, midway=lambda: None):
    messages = [user(chat_part(picture(90, 50)), text("and"), chat_part(picture(20, 40)))]
    options = {"max_tokens": tokens, "seed": 3, "logprobs": True, "extra_body": {"ignore_eos": True}}
    found = []
    for chunk in server.client.chat.completions.create(model=server.model, messages=messages, stream=True, **options):
        new = [each.logprob for choice in chunk.choices if choice.logprobs for each in choice.logprobs.content]
        if new and not found:
            midway()
        found += new
    assert len(found) == tokens
    return found


def test_an_answer_is_the_same_after_a_kill_a_save_a_sleep_and_a_rollback(tmp_path):
    with Server(write_tokenizer(write_model(tmp_path / "model", "qwen3_5")), "--tp", 2) as server:
        expected, rank = scores(server, 850), server.ranks()[0]
        assert scores(server, 850, rank.kill) == expected
        assert server.status()["replicas"][0]["restarts"] == 1

        server.admin.quantize("int8")
        quantized = scores(server)
        assert quantized != expected[:8]
        server.admin.save(str(tmp_path / "save"))
        server.admin.load(str(tmp_path / "save"))
        assert scores(server) == quantized

        server.admin.reshard(1)
        scores(server)
        server.admin.rollback()
        server.admin.sleep()
        server.admin.wake()
        assert scores(server) == quantized
