"""Writes logprobs in the three shapes that OpenAI's routes have: a completion's, a chat's, and vLLM's for a prompt."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

import msgspec
from msgspec import Struct

from shardline_core.tokenizer.vocabulary import Vocabulary
from shardline_router.processing.scores import ScoredToken, Scores, Spool
from shardline_router.protocols.pieces import LazyArray
from shardline_router.protocols.replies import finite, token_logprobs
from shardline_router.protocols.validation import Json

Column = Callable[[ScoredToken], object]
_CACHED_RUNS = 512  # of a prompt's JSON, which each of its choices repeats; they take 20 MB at most


class LogprobsWriter:
    """Writes one reply's logprobs."""

    def __init__(self, vocabulary: Vocabulary, top: int, prompt_top: int, as_ids: bool, repeats: bool) -> None:
        self._vocabulary = vocabulary
        self._columns = _Columns("token_id:{}".format if as_ids else vocabulary.label, top, prompt_top)
        self._encoded = lru_cache(_CACHED_RUNS if repeats else 0)(_encoded)

    def of_completion(self, echoed: Scores, generated: Scores) -> Json:
        columns: dict[str, Column] = {
            "tokens": self._columns.token,
            "token_logprobs": _chosen,
            "top_logprobs": self._columns.likeliest,
            "text_offset": _offset,
        }
        return {
            name: LazyArray(chain(self._shared(echoed, column), _runs(generated, column)))
            for name, column in columns.items()
        }

    def of_chat(self, generated: Scores) -> Json:
        runs = (
            token_logprobs(run, self._vocabulary, self._columns.label, self._columns.top) for run in generated.runs()
        )
        return {"content": LazyArray(runs), "refusal": None}

    def of_prompt(self, prompt: Scores) -> LazyArray:
        return LazyArray(self._shared(prompt, self._columns.ranked))

    def _shared(self, prompt: Scores, column: Column) -> Iterator[Sequence[object]]:
        return ([self._encoded(prompt.spool, position, column)] for position in prompt.positions)


class _Columns(Struct, frozen=True):
    """Says what a reply shows of one token. The replica reports as many top tokens as the larger of the two counts."""

    label: Callable[[int], str]
    top: int
    prompt_top: int

    def token(self, scored: ScoredToken) -> str:
        return self.label(scored.token)

    def likeliest(self, scored: ScoredToken) -> dict[str, float] | None:
        """Lists the likeliest tokens and the chosen one. Of two spelled alike, the likelier keeps the name."""
        if scored.logprobs is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*scored.logprobs.top[: self.top], (scored.token, scored.logprobs.chosen)):
            top.setdefault(self.label(token), finite(logprob))
        return top

    def ranked(self, scored: ScoredToken) -> dict[int, Json] | None:
        """Lists the prompt's token and then the likeliest, by id. It has no rank unless some were asked for."""
        if scored.logprobs is None:
            return None
        ranks = {scored.token: scored.logprobs.rank or None}
        ranks |= {token: rank for rank, (token, _) in enumerate(scored.logprobs.top, 1)}
        return {
            token: {"logprob": finite(logprob), "rank": ranks.get(token), "decoded_token": self.label(token)}
            for token, logprob in ((scored.token, scored.logprobs.chosen), *scored.logprobs.top[: self.prompt_top])
        }


def _runs(scores: Scores, column: Column) -> Iterator[Sequence[object]]:
    return (list(map(column, run)) for run in scores.runs())


def _encoded(spool: Spool, position: int, column: Column) -> msgspec.Raw:
    """Returns a run's items as JSON, with commas between."""
    return msgspec.Raw(msgspec.json.encode(list(map(column, spool.read(position))))[1:-1])


def _chosen(scored: ScoredToken) -> float | None:
    return finite(scored.logprobs.chosen) if scored.logprobs else None


def _offset(scored: ScoredToken) -> int:
    return scored.offset
