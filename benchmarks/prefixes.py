"""Traffic with prefixes to share, for real and simulated fleets. Each user sends its prompts one after another."""

from random import Random

Users = list[list[list[int]]]

QUESTION_TOKENS = 24
TURNS = 8
TURN_TOKENS = 160  # stands for the last answer and the next question


def documents(count: int, tokens: int, users: int, requests: int, skew: float = 0.0) -> Users:
    """Short questions about shared documents. The one of rank r is chosen in proportion to r to the power -`skew`."""
    random = Random(0)
    texts = [_text(random, tokens) for _ in range(count)]
    chosen = random.choices(texts, [rank**-skew for rank in range(1, count + 1)], k=requests)
    return [[text + _text(random, QUESTION_TOKENS) for text in chosen[user::users]] for user in range(users)]


def chats(users: int, conversations: int) -> Users:
    """Each prompt is the last one and a turn more. All conversations open with one system prompt, a turn long."""
    random = Random(0)
    system = _text(random, TURN_TOKENS)
    wholes = [[system + _text(random, TURNS * TURN_TOKENS) for _ in range(conversations)] for _ in range(users)]
    return [[whole[: turns * TURN_TOKENS] for whole in own for turns in range(2, TURNS + 2)] for own in wholes]


def _text(random: Random, tokens: int) -> list[int]:
    return random.choices(range(100, 10_000), k=tokens)
