"""Lays a step's integers out for the kernels, as sections of one flat int32 buffer, so that a step is one copy.

    bucket = Bucket.decode(rows, max_positions, deterministic)  # or Bucket.mixed, or Bucket.for_batch
    used = fill(host, batch, bucket)
    device[:used].copy_(host[:used])
    ops = CudaOps(DeviceBatch.view(device, bucket), ...)

A bucket fixes every shape and grid. The host also cuts attention into jobs here, so that a long context among short
ones is spread over the whole GPU. Block tables come last and hold no padding, so only the blocks in use are copied.
Any window tables follow them, and have their own slots and jobs.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.ops import BLOCK_TOKENS, Batch, Indices, Limits

JOB_TOKENS = 128  # the most queries in one prefill job
MIN_SPLIT = 128  # keys; splits are multiples of this, and so of every tile of keys
FIXED_SPLIT = 1024  # keys in a split, when deterministic
LONG_PROMPT = 1024  # the fewest tokens that are given to SDPA

Integers = NDArray[np.integer]


class Jobs(NamedTuple):
    """A job attends some consecutive queries of a sequence to some of its keys. In the buffer, a field is a column."""

    row: Integers  # of the first query
    queries: Integers  # 0 in an unused job
    position: Integers  # of the first query
    table: Integers  # where the sequence's blocks begin in `tables`
    start: Integers  # the first key
    stop: Integers
    partial: Integers  # 1 if other jobs hold the rest of these queries' keys


JOB_FIELDS = len(Jobs._fields)
MERGE_FIELDS = 3  # a row, its first decode job, and how many it has; 0 in an unused merge


class Prompt(NamedTuple):
    """The leading tokens of a long prompt with no cached prefix, which SDPA can take in place of their prefill jobs."""

    row: int
    tokens: int
    table: int
    window_table: int


@dataclass(frozen=True)
class Bucket:
    """The sizes of a padded batch. A sequence with one token in the step is a decode, and any other is a prefill.

    Rows beyond a batch's are padding, which writes no KV and attends to nothing. It counts as one more prefill if the
    bucket has any, and otherwise as decodes.
    """

    tokens: int
    decodes: int
    prefill_jobs: int
    logit_rows: int
    table_entries: int
    deterministic: bool
    windowed: bool = False  # it has room for window tables, with as many entries again

    @classmethod
    def decode(cls, rows: int, max_positions: int, deterministic: bool, windowed: bool = False) -> "Bucket":
        """Returns a bucket for any batch of up to `rows` decodes."""
        return cls(rows, rows, 0, rows, rows * _ceil(max_positions, BLOCK_TOKENS), deterministic, windowed)

    @classmethod
    def mixed(cls, tokens: int, limits: Limits, deterministic: bool) -> "Bucket":
        """Returns a bucket for decodes and prefills of up to `tokens` tokens in all.

        An unused job still costs its launch, so there are jobs for a prefill in every 32 tokens, and for at least 4.
        """
        rows, jobs = min(tokens, limits.logit_rows), tokens // JOB_TOKENS + max(tokens // 32, 4) + 1
        entries = (rows + jobs) * _ceil(limits.positions, BLOCK_TOKENS)
        return cls(tokens, rows, jobs, rows, entries, deterministic, limits.window_tables)

    @classmethod
    def for_batch(cls, batch: Batch, deterministic: bool) -> "Bucket":
        """Returns the bucket that holds exactly this batch, with no padded rows."""
        counts = np.diff(batch.starts)
        prefill_jobs = int((-(-counts[counts > 1] // JOB_TOKENS)).sum())
        entries = int((batch.positions[batch.starts[1:] - 1] // BLOCK_TOKENS + 1).sum())
        decodes, windowed = int((counts == 1).sum()), batch.window_tables is not None
        return cls(len(batch.tokens), decodes, prefill_jobs, len(batch.logit_rows), entries, deterministic, windowed)

    def holds(self, needed: "Bucket") -> bool:
        """Tells whether a batch fits, given its exact bucket."""
        if (padding := self.tokens - needed.tokens) < 0:
            return False
        decodes, jobs = (0, _ceil(padding, JOB_TOKENS)) if self.prefill_jobs else (padding, 0)
        return (
            needed.decodes + decodes <= self.decodes
            and needed.prefill_jobs + jobs <= self.prefill_jobs
            and needed.logit_rows <= self.logit_rows
            and needed.table_entries <= self.table_entries
            and needed.windowed <= self.windowed
        )

    @property
    def spare_jobs(self) -> int:
        """Counts the decode jobs beyond one for each row, over which long contexts are split."""
        most, split = (512, FIXED_SPLIT) if self.deterministic else (128, MIN_SPLIT)
        return min(most, _ceil(self.table_entries * BLOCK_TOKENS, split)) if self.decodes else 0

    @cached_property
    def sections(self) -> dict[str, slice]:
        """Says where each of DeviceBatch's tensors lies. They start on 16 bytes, since Triton specializes on that."""
        sizes = {
            "tokens": self.tokens,
            "positions": self.tokens,
            "slots": self.tokens,
            "rotations": self.tokens,
            "adapters": self.tokens,
            "logit_rows": self.logit_rows,
            "logit_adapters": self.logit_rows,
            "prefill_jobs": self.prefill_jobs * JOB_FIELDS,
            "decode_jobs": (self.decodes + self.spare_jobs) * JOB_FIELDS,
            "merges": min(self.decodes, self.spare_jobs) * MERGE_FIELDS,
        }
        sizes |= {f"window_{name}": sizes[name] * self.windowed for name in ("slots", "prefill_jobs", "decode_jobs")}
        sizes["tables"] = self.table_entries * (1 + self.windowed)
        sections, start = {}, 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += size + -size % 4
        return sections

    @property
    def size(self) -> int:
        """The length of a buffer, in int32s."""
        return int(self.sections["tables"].stop)


class DeviceBatch(NamedTuple):
    """Flat int32 views of one buffer, and what the host knows of a step that is not in a graph."""

    tokens: Tensor  # [rows], at the start of the buffer; may be rewritten on the device before the pass
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: block * BLOCK_TOKENS + offset, or -1 in a padded row
    rotations: Tensor  # [rows]
    adapters: Tensor  # [rows]
    logit_rows: Tensor  # padded with 0
    logit_adapters: Tensor
    prefill_jobs: Tensor  # [jobs * JOB_FIELDS]
    decode_jobs: Tensor  # [jobs * JOB_FIELDS]
    merges: Tensor  # [merges * MERGE_FIELDS]: the rows whose keys are split over several jobs
    window_slots: Tensor  # these three are empty unless the bucket is windowed
    window_prefill_jobs: Tensor
    window_decode_jobs: Tensor
    tables: Tensor  # every sequence's blocks, end to end
    prompts: tuple[Prompt, ...]  # their jobs are the last of prefill_jobs

    @classmethod
    def view(cls, buffer: Tensor, bucket: Bucket, prompts: tuple[Prompt, ...] = ()) -> "DeviceBatch":
        """Cuts an int32 buffer that starts on 16 bytes into its sections. It need only hold what `fill` will use."""
        return cls(**{name: buffer[section] for name, section in bucket.sections.items()}, prompts=prompts)

    def windowed(self) -> "DeviceBatch":
        """Returns the batch as a layer with a window sees it."""
        if not len(self.window_slots):
            return self
        return self._replace(
            slots=self.window_slots,
            prefill_jobs=self.window_prefill_jobs,
            decode_jobs=self.window_decode_jobs,
            prompts=tuple(prompt._replace(table=prompt.window_table) for prompt in self.prompts),
        )


def sdpa_tokens(prompt_tokens: int) -> int:
    """Returns how many leading tokens of a prompt SDPA takes. cuDNN compiles for each length, so there are few."""
    unit = max((1 << prompt_tokens.bit_length()) // 8, LONG_PROMPT // 2)
    return prompt_tokens - prompt_tokens % unit if prompt_tokens >= LONG_PROMPT else 0


def long_prompts(batch: Batch) -> tuple[Prompt, ...]:
    rows, counts, lengths, blocks, tables = _runs(batch)
    fresh = np.flatnonzero((counts == lengths) & (counts >= LONG_PROMPT))
    return tuple(
        Prompt(int(rows[i]), sdpa_tokens(int(counts[i])), int(tables[i]), int(tables[i] + blocks.sum())) for i in fresh
    )


def fill(buffer: Indices, batch: Batch, bucket: Bucket, stores: bool = True) -> int:
    """Writes the batch, padded to the bucket. Returns how many leading int32s the device needs.

    Without `stores`, no row has a slot, and so the pass leaves the KV cache as it is.
    """
    first_rows, counts, lengths, blocks, tables = _runs(batch)
    rows, padding, single = len(batch.tokens), bucket.tokens - len(batch.tokens), counts == 1
    padded_decodes = 0 if bucket.prefill_jobs else padding
    if padding < 0 or np.count_nonzero(single) + padded_decodes > bucket.decodes:
        raise ValueError(f"a batch of {rows} tokens in {len(counts)} sequences does not fit {bucket}")

    sequences = np.repeat(np.arange(len(counts)), counts)
    index, offset = np.divmod(batch.positions, BLOCK_TOKENS)
    slots = batch.tables[sequences, index] * BLOCK_TOKENS + offset if stores else index[:0]
    nothing = np.zeros(padded_decodes, dtype=np.int64)  # a padded row has no keys, and so its result is zeros
    decode_jobs, merges = _cut_decodes(
        np.concatenate([first_rows[single], np.arange(rows, rows + padded_decodes)]),
        np.concatenate([lengths[single], nothing]),
        np.concatenate([tables[single], nothing]),
        bucket,
    )
    contents: dict[str, Integers] = {"tokens": batch.tokens, "positions": batch.positions, "slots": slots}
    contents |= {"logit_rows": batch.logit_rows, "decode_jobs": decode_jobs, "merges": merges}
    if batch.rotations.any():
        contents["rotations"] = batch.rotations[sequences]
    if batch.adapters.any():
        adapters = batch.adapters[sequences]
        contents |= {"adapters": adapters, "logit_adapters": adapters[batch.logit_rows]}
    if bucket.prefill_jobs or not single.all():
        prefills = np.array([first_rows, counts, lengths, tables])[:, ~single]
        contents["prefill_jobs"] = _cut_prefills(*np.column_stack([prefills, [rows, padding - padded_decodes, 0, 0]]))

    sections, entries, all_tables = bucket.sections, int(blocks.sum()), [batch.tables]
    if bucket.windowed:
        all_tables.append(windows := batch.tables if batch.window_tables is None else batch.window_tables)
        contents["window_slots"] = windows[sequences, index] * BLOCK_TOKENS + offset if stores else slots
        shift = entries * (np.array(Jobs._fields) == "table")
        contents |= {f"window_{name}": contents[name] + shift for name in contents if name.endswith("_jobs")}
        entries *= 2
    for name, size in [*((name, values.size) for name, values in contents.items()), ("tables", entries)]:
        if size > len(buffer[sections[name]]):
            raise ValueError(f"the batch's {name} do not fit {bucket} in a buffer of {len(buffer)}")
    head: int = sections["tables"].start
    buffer[:head] = 0
    buffer[sections["slots"]] = buffer[sections["window_slots"]] = -1
    for name, values in contents.items():
        buffer[sections[name]][: values.size] = values.ravel()
    held = [table[:count] for each in all_tables for table, count in zip(each, blocks.tolist(), strict=True)]
    np.concatenate(held, out=buffer[head : head + entries])
    return head + entries


def _runs(batch: Batch) -> tuple[Integers, Integers, Integers, Integers, Integers]:
    """Returns each sequence's first row, rows, length and blocks, and where those blocks begin in `tables`."""
    lengths = batch.positions[batch.starts[1:] - 1].astype(np.int64) + 1
    blocks = -(-lengths // BLOCK_TOKENS)
    return batch.starts[:-1], np.diff(batch.starts), lengths, blocks, np.cumsum(blocks) - blocks


def _cut_prefills(rows: Integers, counts: Integers, lengths: Integers, tables: Integers) -> Integers:
    """Returns [jobs, JOB_FIELDS], longest first so that short jobs fill the GPU's last wave. A Prompt's come last."""
    run, piece = _pieces(-(-counts // JOB_TOKENS))
    skipped, zeros = piece * JOB_TOKENS, np.zeros_like(piece)
    queries = np.minimum(counts[run] - skipped, JOB_TOKENS)
    position = (lengths - counts)[run] + skipped
    jobs = Jobs(rows[run] + skipped, queries, position, tables[run], zeros, np.maximum(position + queries, 0), zeros)
    in_prompt = (
        skipped < np.array([sdpa_tokens(count) for count in np.where(counts == lengths, counts, 0).tolist()])[run]
    )
    return np.array(jobs).T[np.lexsort((-jobs.stop, in_prompt))]


def _cut_decodes(rows: Integers, lengths: Integers, tables: Integers, bucket: Bucket) -> tuple[Integers, Integers]:
    """Splits the decodes' keys, as in flash-decoding, into [jobs, JOB_FIELDS] and [merges, MERGE_FIELDS].

    Splits are as short as the spare jobs allow. Fixed splits may outnumber those: then a row's first job takes
    several, and merges them itself in the order that the merge kernel would.
    """
    total, spare = max(int(lengths.sum()), 1), max(bucket.spare_jobs, 1)
    split = FIXED_SPLIT if bucket.deterministic else _ceil(total, spare * MIN_SPLIT) * MIN_SPLIT
    splits = np.maximum(-(-lengths // split), 1)
    counts = np.minimum(splits, 1 + lengths * spare // total)
    run, piece = _pieces(counts)
    last = piece + (splits - counts)[run]
    start, stop = np.where(piece > 0, last * split, 0), np.minimum((last + 1) * split, lengths[run])
    jobs = Jobs(rows[run], np.ones_like(run), lengths[run] - 1, tables[run], start, stop, np.sign(counts - 1)[run])
    return np.array(jobs).T, np.array([rows, np.cumsum(counts) - counts, counts]).T[counts > 1]


def _pieces(counts: Integers) -> tuple[Integers, Integers]:
    """Numbers each owner's pieces: counts [2, 1] give the owners [0, 0, 1] and the places [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
