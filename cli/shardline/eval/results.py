"""The figures of a run, and of a run against a baseline. These are the keys of --json."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from shardline.bench.summary import mean, percentile
from shardline.eval.estimates import Interval, least_divergence, mean_interval, paired_difference, wilson
from shardline.eval.runs import Answer, Passage, Top
from shardline_core.errors import SetupError

LARGEST_EXPONENT = 700


class Perplexity(Struct, frozen=True):
    perplexity: float
    interval: Interval | None
    tokens: int
    windows: int
    bits_per_byte: float | None

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> "Perplexity":
        if not (losses := [-logprob for passage in passages for logprob in passage.logprobs]):
            raise SetupError("The text is a single token, so there is nothing to predict. Use a longer one.")
        size, span = sum(passage.size or 0 for passage in passages), mean_interval(losses)
        bits = sum(losses) / math.log(2) / size if size else None
        return cls(_exp(fmean(losses)), span and (_exp(span[0]), _exp(span[1])), len(losses), len(passages), bits)


class Accuracy(Struct, frozen=True):
    accuracy: float
    interval: Interval
    correct: int
    questions: int
    unanswered: int

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Accuracy":
        correct, count = sum(answer.chosen == answer.right for answer in answers), len(answers)
        return cls(correct / count, wilson(correct, count), correct, count, sum(a.chosen is None for a in answers))


class Comparison(Struct, frozen=True, kw_only=True):
    """A run against its baseline. A figure is None if it cannot be computed, as across two tokenizers."""

    difference: float | None  # this run's perplexity or accuracy, less the baseline's
    difference_interval: Interval | None
    top1_agreement: float | None
    kl: float | None
    kl_p99: float | None
    kl_positions: int
    kl_coverage: float | None  # the baseline's mean mass on the tokens that both listed


def by_subject(answers: Sequence[Answer]) -> dict[str, Accuracy]:
    groups = defaultdict(list)
    for answer in answers:
        groups[answer.subject].append(answer)
    return {subject: Accuracy.of(groups[subject]) for subject in sorted(groups)}


def compare_passages(ours: Sequence[Passage], theirs: Sequence[Passage]) -> Comparison:
    if any(len(one.tokens) != len(other.tokens) for one, other in zip(ours, theirs, strict=True)):
        return _comparison(None, None, None, [])
    changes, places = [], []
    for one, other in zip(ours, theirs, strict=True):
        changes += [before - after for before, after in zip(other.logprobs, one.logprobs, strict=True)]
        # Servers spell partial characters differently, so those positions' top logprobs cannot be matched.
        rows = zip(other.tops, one.tops, other.tokens, one.tokens, strict=True)
        places += [(before, after, token) for before, after, token, same in rows if before and after and token == same]
    base, span = Perplexity.of(theirs).perplexity, mean_interval(changes)
    interval = span and (base * (_exp(span[0]) - 1), base * (_exp(span[1]) - 1))
    agreement = mean(not _best(before).isdisjoint(_best(after)) for before, after, _ in places)
    return _comparison(Perplexity.of(ours).perplexity - base, interval, agreement, places)


def compare_answers(ours: Sequence[Answer], theirs: Sequence[Answer]) -> Comparison:
    pairs = list(zip(ours, theirs, strict=True))
    changes = [(one.chosen == one.right) - (other.chosen == other.right) for one, other in pairs]
    interval = paired_difference(changes.count(1), changes.count(-1), len(pairs))
    alike = all(one.prompt_tokens == other.prompt_tokens for one, other in pairs)  # else the tokenizers differ
    places = [(other.top, one.top, None) for one, other in pairs if alike and one.top and other.top]
    return _comparison(fmean(changes), interval, fmean(one.chosen == other.chosen for one, other in pairs), places)


def _comparison(
    difference: float | None,
    interval: Interval | None,
    agreement: float | None,
    places: Sequence[tuple[Top, Top, str | None]],
) -> Comparison:
    divergences = [least_divergence(*place) for place in places]
    return Comparison(
        difference=difference,
        difference_interval=interval,
        top1_agreement=agreement,
        kl=mean(divergences),
        kl_p99=percentile(divergences, 99),
        kl_positions=len(places),
        kl_coverage=mean(sum(math.exp(before[key]) for key in before if key in after) for before, after, _ in places),
    )


def _best(top: Top) -> set[str]:
    """Returns all the tokens with the highest logprob, since 16-bit logits often tie."""
    most = max(top.values())
    return {token for token, logprob in top.items() if logprob == most}


def _exp(exponent: float) -> float:
    return math.exp(min(exponent, LARGEST_EXPONENT))
