"""Samples on the device. Nothing here waits for it or reads a tensor's values, until the results are asked for."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from shardline_kernels.cuda.device import Arrays, Device, upload
from shardline_kernels.cuda.kernels import sampling
from shardline_kernels.sampling import Choice, Penalties, Query, Row, Sampled, SampleSpec, Scores, placeholder

MIN_TEMPERATURE = 1e-37  # a GPU may take a smaller float32 for 0, and divide by it
DROPPED = -1e30  # the processed logit of a token that cannot be drawn, since softmax_stats takes -inf for a fault
SORTED_ROWS = 16  # at a time, because sorting takes many times a row's memory


class DeviceSampler:
    """Samples into the buffer that `last_tokens` returns. `check` raises if the TP group broke during the step."""

    overlaps = True

    def __init__(self, device: Device, last_tokens: Callable[[], Tensor], check: Callable[[], None]) -> None:
        self._device, self._last_tokens, self._check = device, last_tokens, check

    def __call__(self, logits: Tensor, choices: Sequence[Choice], queries: Sequence[Query]) -> Callable[[], Sampled]:
        count = len(logits)
        if choices:
            adjusted, rows = self._sample(logits, choices)
            if drawn := [placeholder(query.token) for query in queries if query.processed]:
                parts = (drawn[start : start + SORTED_ROWS] for start in range(0, len(drawn), SORTED_ROWS))
                logits = torch.cat([logits, *(self._process(adjusted, rows, choices, part) for part in parts)])
                added = iter(range(count, len(logits)))
                queries = [query._replace(row=next(added)) if query.processed else query for query in queries]
        results = [sampling.softmax_stats(logits), self._last_tokens()[: len(choices)]]
        wait = self._device.download([*results, *(self._look_up(logits, queries) if queries else ())])

        def finish() -> Sampled:
            arrays = wait()
            self._check()
            return _read(arrays, queries, count)

        return finish

    def download(self, rows: Tensor) -> Callable[[], Row]:
        wait = self._device.download([rows.float()])

        def finish() -> Row:
            [array] = wait()
            self._check()
            return array

        return finish

    def _sample(self, logits: Tensor, choices: Sequence[Choice]) -> tuple[Tensor, Sequence[int]]:
        """Draws the tokens, and returns the adjusted logits with each choice's row in them."""
        rows: Sequence[int] = [choice.row for choice in choices]
        top_k = np.array([spec.top_k if spec.temperature else 0 for _, spec, *_ in choices])
        top_k[top_k >= logits.shape[1]] = 0
        if top_k.any() or any(choice.adjusts for choice in choices):
            logits, rows = logits.index_select(0, self._upload(rows, np.int64)), range(len(rows))
            self._adjust(logits, choices)

        specs = [choice.spec for choice in choices]
        integers = [(row, spec.key & 0xFFFFFFFF, spec.key >> 32) for row, spec in zip(rows, specs, strict=True)]
        floats = self._upload(
            [
                (each.temperature and max(each.temperature, MIN_TEMPERATURE), each.top_p, each.min_p, -math.inf)
                for each in specs
            ],
            np.float32,
        )
        if top_k.any():
            limits = self._upload(top_k[:, None], np.int64)
            least = logits.topk(int(top_k.max())).values.gather(1, (limits - 1).clamp(min=0))
            floats[:, 3:] = least.masked_fill(limits == 0, -math.inf)
        sampling.sample(
            logits, self._upload(np.array(integers, np.uint32).view(np.int32), np.int32), floats, self._last_tokens()
        )
        return logits, rows

    def _process(self, adjusted: Tensor, rows: Sequence[int], choices: Sequence[Choice], part: list[int]) -> Tensor:
        """Returns logits whose softmax is the distribution that each of the choices in `part` drew from."""
        specs = [choices[index].spec for index in part]
        x = adjusted.index_select(0, self._upload([rows[index] for index in part], np.int64))
        temperatures = self._upload([[max(each.temperature or 1, MIN_TEMPERATURE)] for each in specs], np.float32)
        x = ((x - x.amax(1, keepdim=True)) / temperatures).clamp_(min=DROPPED)
        if not any(each.cuts for each in specs):
            return x
        tokens = self._resolve(self._upload(list(map(placeholder, part)), np.int32))
        drawn = x.gather(1, tokens.long()[:, None])  # the kernel rounds otherwise, and did keep this token
        return x.masked_fill_(x < self._least_kept(x, specs).minimum(drawn), DROPPED)

    def _least_kept(self, x: Tensor, specs: Sequence[SampleSpec]) -> Tensor:
        """Returns [rows, 1]: the least logit that min_p, top_k and top_p keep, in rows whose largest is 0."""
        width, ordered = x.shape[1], x.sort(descending=True).values
        specs = [each if each.cuts else SampleSpec(1, 0, 1, 0, 0) for each in specs]
        last = self._upload([[min(each.top_k or width, width) - 1] for each in specs], np.int64)
        floor = self._upload([[math.log(each.min_p) if each.min_p else DROPPED] for each in specs], np.float32)
        least, top_p = (
            ordered.gather(1, last).maximum(floor),
            self._upload([[each.top_p] for each in specs], np.float64),
        )
        # Integers add up alike in any order, so a row's result does not depend on the others.
        mass = (ordered.exp() * 2.0**40).masked_fill_(ordered < least, 0).long().cumsum(1)
        within = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp_(max=width - 1)
        return torch.where(top_p < 1, ordered.gather(1, within), least)

    def _adjust(self, logits: Tensor, choices: Sequence[Choice]) -> None:
        """Applies biases, penalties, bans and masks. Where an index repeats, every write to it has the same value."""
        flat, width = logits.view(-1), logits.shape[1]
        if biased := [(row * width + token, bias) for row, each in enumerate(choices) for token, bias in each.bias]:
            places, biases = zip(*biased, strict=True)
            flat.index_add_(0, self._upload(places, np.int64), self._upload(biases, np.float32))

        penalized = {row: choice.penalties for row, choice in enumerate(choices) if choice.penalties}
        if repeating := {row: each for row, each in penalized.items() if each.repetition != 1}:
            seen, (strength, _, _) = self._history(repeating, width, prompts=True)
            x = flat.gather(0, seen)
            flat.scatter_(0, seen, torch.where(x > 0, x / strength, x * strength))
        if counting := {row: each for row, each in penalized.items() if each.presence or each.frequency}:
            generated, (_, presence, frequency) = self._history(counting, width, prompts=False)
            counts = torch.zeros_like(flat).index_add_(0, generated, torch.ones_like(presence))  # whole, so exact
            flat.scatter_(
                0, generated, flat.gather(0, generated) - (counts.gather(0, generated) * frequency + presence)
            )

        if banned := [row * width + token for row, choice in enumerate(choices) for token in choice.banned]:
            flat.scatter_(0, self._upload(banned, np.int64), -math.inf)
        if masked := [(row, choice.allowed) for row, choice in enumerate(choices) if choice.allowed is not None]:
            masks = np.full((len(masked), 1 + -(-width // 32)), -1, dtype=np.int32)
            for line, (row, mask) in zip(masks, masked, strict=True):
                line[0], line[1 : 1 + len(mask)] = row, mask[: len(line) - 1]
            sampling.apply_bitmask(logits, upload(self._device, masks))

    def _history(self, rows: dict[int, Penalties], width: int, prompts: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns, for each token so far, its logit's flat index and its row's three penalties."""
        histories = [each.tokens[0 if prompts else each.prompt_length :] for each in rows.values()]
        tokens = self._resolve(self._upload(np.concatenate(histories), np.int32))
        owners = self._upload(np.repeat(np.arange(len(rows), dtype=np.int32), list(map(len, histories))), np.int32)
        starts = self._upload([row * width for row in rows], np.int64)
        strengths = self._upload(
            [(each.repetition, each.presence, each.frequency) for each in rows.values()], np.float32
        )
        return starts.index_select(0, owners) + tokens, strengths.index_select(0, owners).unbind(1)

    def _look_up(self, logits: Tensor, queries: Sequence[Query]) -> list[Tensor]:
        """Gathers the queried tokens' logits, and if any query has a `top`, the top logits and tokens and the ranks."""
        rows = self._upload([query.row for query in queries], np.int64)
        tokens = self._resolve(self._upload([query.token for query in queries], np.int32))
        chosen = logits.view(-1).gather(0, rows * logits.shape[1] + tokens)
        if not (top := min(max(query.top for query in queries), logits.shape[1])):
            return [chosen]
        picked = logits.index_select(0, rows)
        return [chosen, *picked.topk(top, sorted=False), picked.gt_(chosen[:, None]).sum(1) + 1]

    def _resolve(self, tokens: Tensor) -> Tensor:
        """Fills in placeholders. A failed sample becomes token 0, a valid index until the host learns of it."""
        if len(tokens):
            sampling.fill_placeholders(tokens, self._last_tokens())
        return tokens.clamp_(min=0)

    def _upload(self, values: ArrayLike, dtype: DTypeLike) -> Tensor:
        return upload(self._device, np.asarray(values, dtype))


def _read(arrays: Arrays, queries: Sequence[Query], rows: int) -> Sampled:
    """Turns the downloaded arrays into tokens and logprobs. Processed rows follow the step's own `rows`."""
    summary, tokens, *found = arrays
    largest, sums = summary.astype(np.float64).T
    finite, scores = sums > 0, []
    if queries:
        log_sums = (largest + np.log(np.where(finite, sums, 1)))[[query.row for query in queries]]
        tops: list[list[tuple[int, float]]] = [[] for _ in queries]
        ranks = [0] * len(queries)
        if len(found) > 1:
            ranks = [query.top and int(rank) for query, rank in zip(queries, found[3], strict=True)]
            order = np.lexsort((found[2], -found[1]))
            values, others = (np.take_along_axis(each, order, 1) for each in found[1:3])
            pairs = zip(others.tolist(), (values - log_sums[:, None]).tolist(), queries, strict=True)
            tops = [
                [each for each in zip(ids, logprobs, strict=True) if each[1] > DROPPED / 2][: query.top]
                for ids, logprobs, query in pairs
            ]
        scores = [Scores(*each) for each in zip((found[0] - log_sums).tolist(), tops, ranks, strict=True)]
    return Sampled(finite[:rows].tolist(), tokens.tolist(), scores)
