"""Builds transformers' tokenizer files from a GGUF file's vocabulary and chat template.

transformers derives SentencePiece's merges. Its whole `convert_gguf_tokenizer` is not used, because it gives other ids:
it does not split SmolLM's digits, drops a leading space under SentencePiece, and takes an unknown pre-tokenizer for
GPT-2's. Its table of split patterns is missing from transformers 5.17.
"""

import json
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shardline_core.errors import SetupError
from shardline_workers.checkpoints.gguf.header import Header

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # a token's type
ADDED = (UNKNOWN, CONTROL, USER_DEFINED)  # the types that are matched whole in text
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens swallow the spaces after them
SPACE = "\u2581"
END_KEYS = ("eos", "eot", "eom")
END_WORDS: tuple[str, ...] = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>")
END_WORDS += ("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|observation|>", "[e~[")
END_WORDS += ("<|eot|>", "<|eom|>", "<eos>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>")

# The regular expressions that models' own tokenizers split text with.
ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD, SYMBOLS = f"(?:{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*)", r" ?[^\s\p{L}\p{N}]+"
GPT2 = rf"{ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)|\s+"
QWEN2 = rf"(?i:{ENDINGS})|{LEAD}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}"
LLAMA3 = rf"(?i:{ENDINGS})|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}"
TEKKEN = rf"{CASED_WORD}|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"
GPT4O = rf"{CASED_WORD}(?i:{ENDINGS})?|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n/]*|{SPACES}"
QWEN35 = rf"(?i:{ENDINGS})|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
WORD_WITHOUT_HAN = CASED_WORD.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")
KIMI = rf"\p{{Han}}+|{WORD_WITHOUT_HAN}(?i:{ENDINGS})?|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}"
EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek V2's words are of the letters that have a case, apart from some ranges.
NOT_IN_WORDS = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68\U00010570-\U000105bc"
NOT_IN_WORDS += "\U00016e40-\U00016e7f\U0001d400-\U0001df2a"
DEEPSEEK_V2: tuple[str, ...] = (r"[\r\n]", rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{NOT_IN_WORDS}]]+")
DEEPSEEK_V2 += ("\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", r"\s+\z", EAST_ASIAN, r"\p{N}")
DEEPSEEK_V3: tuple[str, ...] = (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+")
DEEPSEEK_V3 += (r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,)


class PreTokenizer(NamedTuple):
    """Says how a model splits text before BPE. A GGUF file holds only the pre-tokenizer's name."""

    splits: tuple[str, ...]  # applied in turn
    ignore_merges: bool = False  # a word that is itself a token is not built from merges
    bos: bool = False  # whether to add a BOS, if the file does not say
    nfc: bool = False


PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "phi-2", "gigachat", "mellum"), PreTokenizer((GPT2,))),
    **dict.fromkeys(("mpt", "olmo"), PreTokenizer((GPT2,), nfc=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "minerva-7b"), PreTokenizer((r"\p{N}", GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"), PreTokenizer((LLAMA3,), True, True)),
    **dict.fromkeys(("dbrx", "smaug-bpe", "chatglm-bpe"), PreTokenizer((LLAMA3,))),
    **dict.fromkeys(("glm4", "glm5"), PreTokenizer((LLAMA3,), True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), PreTokenizer((QWEN2,), nfc=True)),
    **dict.fromkeys(("tekken", "pixtral"), PreTokenizer((TEKKEN,), True, True)),
    **dict.fromkeys(("gpt-4o", "minimax-m2"), PreTokenizer((GPT4O,))),
    "llama4": PreTokenizer((GPT4O,), bos=True),
    "qwen35": PreTokenizer((QWEN35,), nfc=True),
    "kimi-k2": PreTokenizer((KIMI,), True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", EAST_ASIAN, r"\p{N}")),
    "deepseek-llm": PreTokenizer(DEEPSEEK_V2),
    "deepseek-v3": PreTokenizer(DEEPSEEK_V3),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),  # llama.cpp's, if the file names none
}


class Vocabulary:
    """Reads and checks the tokenizer.ggml keys of a GGUF file."""

    def __init__(self, header: Header) -> None:
        self.what, self.metadata = header.what, header.metadata
        self.tokens: list[str] = self.array("tokens", str)
        self.types: list[int] = self.array("token_type", int, len(self.tokens)) or [NORMAL] * len(self.tokens)

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}", default)

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        items = self.get(key, [])
        if not isinstance(items, list) or (items and (type(items[0]) is not kind or length not in (None, len(items)))):
            raise self.refusal(f"its tokenizer.ggml.{key} is not a list of {kind.__name__} that fits its tokens")
        return items

    def special(self, role: str) -> int | None:
        token = self.get(f"{role}_token_id")
        return token if type(token) is int and 0 <= token < len(self.tokens) else None

    def refusal(self, reason: str) -> SetupError:
        return SetupError(
            f"The tokenizer in {self.what} cannot be used: {reason}. Pass --tokenizer with the original model's."
        )


def generation_config(header: Header) -> dict[str, list[int]]:
    listed = {"eos_token_id": end_tokens(header), "suppress_tokens": Vocabulary(header).array("suppress_tokens", int)}
    return {key: tokens for key, tokens in listed.items() if tokens}


def end_tokens(header: Header) -> list[int]:
    """Returns the ids that end a reply. A file names one or two; the rest are known by their text, as in llama.cpp."""
    vocabulary = Vocabulary(header)
    typed = enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
    by_text = {text: token for token, (text, kind) in typed if kind in (CONTROL, USER_DEFINED) and text in END_WORDS}
    if "<|return|>" in by_text:  # in Harmony, <|end|> only closes one message of a reply
        by_text.pop("<|end|>", None)
    return sorted({*by_text.values()} | {token for role in END_KEYS if (token := vocabulary.special(role)) is not None})


def tokenizer_files(header: Header) -> dict[str, bytes]:
    """Returns tokenizer.json and tokenizer_config.json, or nothing if the file has no vocabulary."""
    vocabulary = Vocabulary(header)
    if not (tokens := vocabulary.tokens):
        return {}
    if (kind := vocabulary.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise vocabulary.refusal(
            f"its kind is {kind!a:.40}, and only gpt2 (BPE), llama (SentencePiece) and gemma4 are read"
        )
    ids: dict[str, int] = {}
    for token, text in enumerate(tokens):  # every id needs a text of its own
        ids[text if text and text not in ids else f"[unused {token}]"] = token
    tokenizer, bos = (_byte_level if kind == "gpt2" else _sentence_piece)(vocabulary, ids)
    strips = kind == "llama" and header.metadata.get("general.architecture") == "phi3"
    added = {text: vocabulary.types[at] != USER_DEFINED for text, at in ids.items() if vocabulary.types[at] in ADDED}
    tokenizer.add_tokens(
        [
            AddedToken(text, special=special, normalized=False, rstrip=strips and text not in PHI3_UNSTRIPPED)
            for text, special in added.items()
        ]
    )
    texts = list(ids)
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    named = {role: texts[own] for role, key in roles.items() if (own := vocabulary.special(key)) is not None}
    # Early Gemma 4 files say that it takes no BOS, and its answers are poor without one.
    first = ["bos"] if "bos" in named and (kind == "gemma4" or vocabulary.get("add_bos_token", bos)) else []
    last = ["eos"] if "eos" in named and vocabulary.get("add_eos_token") else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *first, "$B", *last],
        special_tokens=[{"id": role, "ids": [ids[named[role]]], "tokens": [named[role]]} for role in first + last],
    )
    # transformers would turn an ordinary token that has a role into a special one.
    settings: dict[str, Any] = {f"{role}_token": text for role, text in named.items() if text in added or role == "eos"}
    settings |= {"tokenizer_class": "TokenizersBackend", "chat_template": _templates(header)}
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}


def _merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = ((merge[:at], merge[at + 1 :]) for merge in vocabulary.array("merges", str) for at in [merge.find(" ", 1)])
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Returns a byte-level BPE tokenizer, and whether it adds a BOS by default."""
    name = vocabulary.get("pre") or "default"
    if not isinstance(name, str) or not (pre := PRE_TOKENIZERS.get(name)):
        raise vocabulary.refusal(f"its pre-tokenizer {name!a:.40} is not one of {', '.join(PRE_TOKENIZERS)}")
    tokenizer = Tokenizer(models.BPE(ids, _merges(vocabulary, ids), ignore_merges=pre.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(split), "isolated") for split in pre.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.normalizer = normalizers.NFC() if pre.nfc else None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, pre.bos


def _sentence_piece(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Returns SentencePiece as a BPE tokenizer whose merges are listed or go by score. It adds a BOS by default."""
    from transformers.tokenization_utils_base import generate_merges

    if vocabulary.get("remove_extra_whitespaces"):
        raise vocabulary.refusal("it sets remove_extra_whitespaces")
    scores = vocabulary.array("scores", float, len(ids)) or [0.0] * len(ids)
    pieces = {text: scores[at] for text, at in ids.items() if vocabulary.types[at] == NORMAL and len(text) <= 256}
    unknown = vocabulary.types.index(UNKNOWN) if UNKNOWN in vocabulary.types else vocabulary.special("unknown")
    unk_token = None if unknown is None else list(ids)[unknown]
    merges = _merges(vocabulary, ids) if vocabulary.get("model") == "gemma4" else generate_merges(ids, pieces)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer, True


def _templates(header: Header) -> str | list[dict[str, str]] | None:
    key = "tokenizer.chat_template"
    found = {
        name.removeprefix(key)[1:] or "default": text
        for name, text in header.metadata.items()
        if (name == key or name.startswith(f"{key}.")) and isinstance(text, str)
    }
    if found.keys() <= {"default"}:
        return found.get("default")
    return [{"name": name, "template": text} for name, text in found.items()]
