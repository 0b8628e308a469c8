"""Random prompts. None is ever seeded, so no cache has seen them."""

import random

from msgspec import Struct

from shardline.bench.workloads import Workload

# Each is one token, with its space, in the common vocabularies.
WORDS = (
    *("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by", "on", "not"),
    *("he", "this", "are", "or", "his", "from", "at", "which", "but", "have", "an", "had", "they", "you", "were"),
    *("one", "all", "we", "can", "her", "has", "there", "been", "if", "more", "when", "will", "would", "who", "so"),
)


class Prompt(Struct, frozen=True):
    content: str | list[int]
    max_tokens: int


def random_tokens(workload: Workload, count: int, vocab_size: int) -> list[list[int]]:
    """The lowest ids are left out, as they are control tokens and loose bytes."""
    ids, draw = range(vocab_size // 10, vocab_size), random.Random().choices
    shared = draw(ids, k=workload.shared_len)
    return [shared + draw(ids, k=workload.input_len or 0) for _ in range(count)]


def random_prompts(workload: Workload, count: int, vocab_size: int, text: bool = False) -> list[Prompt]:
    return [
        Prompt("".join(f" {WORDS[token % len(WORDS)]}" for token in tokens) if text else tokens, workload.output_len)
        for tokens in random_tokens(workload, count, vocab_size)
    ]
