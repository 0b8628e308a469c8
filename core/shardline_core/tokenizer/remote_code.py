"""Stands in for the Python that some checkpoints ship in place of a tokenizer or a chat template, as it never runs."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken

TIKTOKEN_FILE = "tiktoken.model"

# How Kimi cuts text into words. It keeps Chinese characters apart from other letters.
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# It leaves the tools for Turns to describe. DeepSeek's bars are not ASCII's.
_DEEPSEEK_3_2 = """\
{%- set asked = namespace(last=-1) %}
{%- for message in messages if message.role != 'system' %}
  {%- if message.role == 'user' %}{% set asked.last = loop.index %}{% endif %}
{%- endfor %}
{{- bos_token }}{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n') }}
{%- for message in messages if message.role != 'system' %}
  {%- if message.role == 'user' %}
    {{- '<¦User¦>' + message.content + '<¦Assistant¦>' }}
  {%- elif message.role == 'tool' %}
    {{- '\\n\\n<function_results>' if loop.first or loop.previtem.role != 'tool' }}
    {{- '\\n<result>' + message.content + '</result>' }}
    {{- '\\n</function_results>\\n\\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- else %}
    {{- '<think>' + (message.reasoning_content or '') if thinking and loop.index > asked.last }}
    {{- '</think>' + message.content }}
    {%- for call in message.tool_calls %}
      {{- '\\n\\n<¦DSML¦function_calls>' if loop.first }}
      {{- '\\n<¦DSML¦invoke name="' + call.function.name + '">' }}
      {%- for key, value in call.function.arguments | items %}
        {{- '\\n<¦DSML¦parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
        {{- (value if value is string else value | tojson) + '</¦DSML¦parameter>' }}
      {%- endfor %}
      {{- '\\n</¦DSML¦invoke>' + ('\\n</¦DSML¦function_calls>' if loop.last else '') }}
    {%- endfor %}
    {{- eos_token }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<think>' if thinking else '</think>' }}{% endif %}
""".replace("¦", "\uff5c")


def kimi_tokenizer(folder: Path) -> Any:
    """Builds transformers' tokenizer from tiktoken's file, which leaves it to Python to say how text is cut."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            lines = map(bytes.split, filter(bytes.strip, Path(tiktoken_url).read_bytes().splitlines()))
            return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}

    config = msgspec.json.decode((folder / "tokenizer_config.json").read_bytes())
    if "tokenization_kimi" not in str(config.get("auto_map")):
        raise ValueError(f"{TIKTOKEN_FILE} is read only for Kimi, since it does not say how text is cut")
    backend = Converter(str(folder / TIKTOKEN_FILE), _KIMI_WORDS).converted()  # type: ignore[no-untyped-call]
    added = {int(token): entry for token, entry in config["added_tokens_decoder"].items()}
    for token in range(backend.get_vocab_size(), max(added) + 1):
        entry = added.get(token, {"content": f"<|reserved_token_{token}|>"})
        backend.add_tokens([AddedToken(entry["content"], normalized=False, special=entry.get("special", True))])
    jinja = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=jinja.read_text("utf-8") if jinja.is_file() else config.get("chat_template"),
        **{name: config[name] for name in ("bos_token", "eos_token", "unk_token", "pad_token") if config.get(name)},
    )


def missing_template(folder: Path, pretrained: Any) -> str | None:
    """Returns a chat template for a checkpoint that has none, if it is of a family that writes its chats in Python."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        family = msgspec.json.decode((folder / "config.json").read_bytes())["model_type"]
        if family == "deepseek_v32" and "\uff5cDSML\uff5c" in pretrained.get_added_vocab():  # its base model lacks that
            return _DEEPSEEK_3_2
    return None
