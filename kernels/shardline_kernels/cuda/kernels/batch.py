"""Lays a step's integers out for the kernels, as sections of one flat int32 buffer, so that a step is one copy.

    bucket = Bucket.decode(rows, max_positions, deterministic)  # or Bucket.mixed, or Bucket.for_batch
    used = fill(host, batch, bucket)
    device[:used].copy_(host[:used])
    ops = CudaOps(DeviceBatch.view(device, bucket), ...)

A bucket fixes every shape and grid. The host also cuts attention into jobs here, so that a long context among short
ones is spread over the whole GPU. Block tables come last and hold no padding, so only the blocks in use are copied.
Any window tables follow them, and have their own slots and jobs. Recurrent layers have jobs of their own too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.ops import BLOCK_TOKENS, NO_STATE, Batch, Indices, Limits

JOB_TOKENS = 128  # the most queries in one prefill job
SHORT_RUN = 16  # the most rows of one sequence that count as decodes, such as a token and its drafts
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
    stop: Integers  # a query sees no key after its own horizon, which may come sooner, or even before `start`
    partial: Integers  # how many jobs share this row's keys, or 0 if this one has them all
    # In a decode job, how many rows of its sequence come before and after its own. Their keys are split alike, so the
    # next row's job for the same keys is `partial` jobs on, and a kernel may take those together.
    before: Integers
    after: Integers


class StateJobs(NamedTuple):
    """A job is up to JOB_TOKENS rows of a sequence, for the recurrent ops. In the buffer, a field is a column."""

    row: Integers  # the first
    before: Integers  # the sequence's rows in this step that precede it
    left: Integers  # those from it to the end. 0 in an unused job
    source: Integers  # the slot that the sequence starts from
    padding: Integers  # in a job with no sequence, how many rows get zeros


JOB_FIELDS = len(Jobs._fields)
STATE_FIELDS = len(StateJobs._fields)
MERGE_FIELDS = 3  # a row, its first decode job, and how many it has; 0 in an unused merge


class Prompt(NamedTuple):
    """The leading tokens of a long prompt with no cached prefix, which SDPA can take in place of their prefill jobs."""

    row: int
    tokens: int
    table: int
    window_table: int


@dataclass(frozen=True)
class Bucket:
    """The sizes of a padded batch. A sequence's rows are decodes if they are at most SHORT_RUN, and else a prefill.

    Rows beyond a batch's are padding, which writes no KV or state and attends to nothing. It counts as one more
    prefill if the bucket has any, and otherwise as decodes.
    """

    tokens: int
    decodes: int
    prefill_jobs: int
    logit_rows: int
    table_entries: int
    deterministic: bool
    windowed: bool = False  # it has room for window tables, with as many entries again
    state_jobs: int = 0  # 0 if the model has no recurrent layers. Padding takes one
    image_rows: int = 0  # 0 in a graph

    @classmethod
    def decode(
        cls, rows: int, max_positions: int, deterministic: bool, windowed: bool = False, states: bool = False
    ) -> "Bucket":
        """Returns a bucket for any batch of up to `rows` decodes."""
        entries = rows * _ceil(max_positions, BLOCK_TOKENS)
        return cls(rows, rows, 0, rows, entries, deterministic, windowed, rows * states)

    @classmethod
    def mixed(cls, tokens: int, limits: Limits, deterministic: bool) -> "Bucket":
        """Returns a bucket for decodes and prefills of up to `tokens` tokens in all.

        An unused job still costs its launch, so there are jobs for a prefill in every 32 tokens, and for at least 4.
        """
        jobs = tokens // JOB_TOKENS + max(tokens // 32, 4) + 1 if tokens > SHORT_RUN else 0
        rows = min(tokens, limits.logit_rows)
        sequences = min(rows + jobs, tokens)
        entries = sequences * _ceil(limits.positions, BLOCK_TOKENS)
        return cls(tokens, tokens, jobs, rows, entries, deterministic, limits.window_tables, sequences * limits.states)

    @classmethod
    def for_batch(cls, batch: Batch, deterministic: bool) -> "Bucket":
        """Returns the bucket that holds exactly this batch, with no padded rows."""
        counts = np.diff(batch.starts)
        short, pieces = counts <= SHORT_RUN, -(-counts // JOB_TOKENS)
        entries = int((batch.positions[batch.starts[1:] - 1] // BLOCK_TOKENS + 1).sum())
        return cls(
            tokens=len(batch.tokens),
            decodes=int(counts[short].sum()),
            prefill_jobs=int(pieces[~short].sum()),
            logit_rows=len(batch.logit_rows),
            table_entries=entries,
            deterministic=deterministic,
            windowed=batch.window_tables is not None,
            state_jobs=int(pieces.sum()),
            image_rows=0 if batch.image_rows is None else len(batch.image_rows),
        )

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
            and (not self.state_jobs or needed.state_jobs + (padding > 0) <= self.state_jobs)
            and needed.image_rows <= self.image_rows
        )

    @property
    def spare_jobs(self) -> int:
        """Counts the decode jobs beyond one for each row, over which long contexts are split."""
        most, split = (512, FIXED_SPLIT) if self.deterministic else (128, MIN_SPLIT)
        return min(most, _ceil(self.table_entries * BLOCK_TOKENS, split)) if self.decodes else 0

    @property
    def merges(self) -> int:
        """Counts the most rows whose keys are split."""
        return min(self.decodes, self.spare_jobs)

    @cached_property
    def sections(self) -> dict[str, slice]:
        """Says where each of DeviceBatch's tensors lies. They start on 16 bytes, since Triton specializes on that."""
        sizes = {
            "tokens": self.tokens,
            "positions": self.tokens,
            "slots": self.tokens,
            "rotations": self.tokens,
            "adapters": self.tokens,
            "rope_shifts": 3 * self.tokens,
            "lookaheads": self.tokens,
            "table_rows": 2 * self.tokens,
            "image_rows": self.image_rows,
            "state_targets": self.tokens if self.state_jobs else 0,
            "state_jobs": self.state_jobs * STATE_FIELDS,
            "logit_rows": self.logit_rows,
            "logit_adapters": self.logit_rows,
            "logit_slots": self.logit_rows,
            "prefill_jobs": self.prefill_jobs * JOB_FIELDS,
            "decode_jobs": (self.decodes + self.spare_jobs) * JOB_FIELDS,
            "merges": self.merges * MERGE_FIELDS,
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
    rope_shifts: Tensor  # [rows * 3]: M-RoPE's positions, less the row's own
    lookaheads: Tensor  # [rows]: how many later positions a row sees in a bidirectional layer
    table_rows: Tensor  # [rows * 2]
    image_rows: Tensor
    state_targets: Tensor  # [rows], with NO_STATE in a padded row. It and the next are empty without state jobs
    state_jobs: Tensor  # [jobs * STATE_FIELDS]
    logit_rows: Tensor  # padded with 0
    logit_adapters: Tensor
    logit_slots: Tensor  # padded with -1
    prefill_jobs: Tensor  # [jobs * JOB_FIELDS]
    decode_jobs: Tensor  # [jobs * JOB_FIELDS]
    merges: Tensor  # [merges * MERGE_FIELDS]: the rows whose keys are split over several jobs
    window_slots: Tensor  # these three are empty unless the bucket is windowed
    window_prefill_jobs: Tensor
    window_decode_jobs: Tensor
    tables: Tensor  # every sequence's blocks, end to end
    partial_jobs: int  # only so many of the first decode jobs can be partial
    prompts: tuple[Prompt, ...]  # their jobs are the last of prefill_jobs
    image_embeddings: NDArray[np.float32] | None
    activations: Tensor | None = None  # uint8 [rows, bytes], from the pipeline stage before

    @classmethod
    def view(cls, buffer: Tensor, bucket: Bucket, batch: Batch | None = None) -> "DeviceBatch":
        """Cuts an int32 buffer that starts on 16 bytes into its sections. It need only hold what `fill` will use.

        The batch is given only for a step that is not in a graph.
        """
        return cls(
            **{name: buffer[section] for name, section in bucket.sections.items()},
            partial_jobs=bucket.merges + bucket.spare_jobs,
            prompts=long_prompts(batch) if batch else (),
            image_embeddings=batch.image_embeddings if batch else None,
        )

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
    if batch.horizons is not None and (batch.horizons > batch.positions).any():
        return ()  # SDPA's mask is causal
    rows, counts, lengths, blocks, tables = _runs(batch)
    fresh = np.flatnonzero((counts == lengths) & (counts >= LONG_PROMPT))
    return tuple(
        Prompt(int(rows[i]), sdpa_tokens(int(counts[i])), int(tables[i]), int(tables[i] + blocks.sum())) for i in fresh
    )


def fill(buffer: Indices, batch: Batch, bucket: Bucket, stores: bool = True) -> int:
    """Writes the batch, padded to the bucket. Returns how many leading int32s the device needs.

    Without `stores`, no row has a slot, and so the pass leaves the KV cache and the states as they are.
    """
    first_rows, counts, lengths, blocks, tables = _runs(batch)
    rows, padding, short = len(batch.tokens), bucket.tokens - len(batch.tokens), counts <= SHORT_RUN
    padded_decodes = 0 if bucket.prefill_jobs else padding
    if padding < 0 or counts[short].sum() + padded_decodes > bucket.decodes:
        raise ValueError(f"a batch of {rows} tokens in {len(counts)} sequences does not fit {bucket}")

    sequences = np.repeat(np.arange(len(counts)), counts)
    index, offset = np.divmod(batch.positions, BLOCK_TOKENS)
    slots = batch.tables[sequences, index] * BLOCK_TOKENS + offset if stores else index[:0]
    runs = np.array([first_rows, counts, lengths, tables])
    padded_runs = np.zeros((4, padded_decodes), dtype=np.int64)  # a padded row has no keys, and so its result is zeros
    padded_runs[0], padded_runs[1] = np.arange(rows, rows + padded_decodes), 1
    decode_jobs, merges = _cut_decodes(np.hstack([runs[:, short], padded_runs]), bucket)
    contents: dict[str, Integers] = {"tokens": batch.tokens, "positions": batch.positions, "slots": slots}
    contents |= {"logit_rows": batch.logit_rows, "decode_jobs": decode_jobs, "merges": merges}
    contents["logit_slots"] = slots[batch.logit_rows] if stores else slots
    if batch.rotations.any():
        contents["rotations"] = batch.rotations[sequences]
    if batch.adapters.any():
        adapters = batch.adapters[sequences]
        contents |= {"adapters": adapters, "logit_adapters": adapters[batch.logit_rows]}
    if batch.rope_positions is not None:
        contents["rope_shifts"] = batch.rope_positions - batch.positions[:, None]
    if batch.horizons is not None:
        contents["lookaheads"] = batch.horizons - batch.positions
    if batch.table_rows is not None:
        contents["table_rows"] = batch.table_rows
    if batch.image_rows is not None:
        contents["image_rows"] = batch.image_rows
    if bucket.prefill_jobs or not short.all():
        prefills = np.column_stack([runs[:, ~short], [rows, padding - padded_decodes, 0, 0]])
        contents["prefill_jobs"] = _cut_prefills(*prefills)

    sections, entries, all_tables = bucket.sections, int(blocks.sum()), [batch.tables]
    if bucket.windowed:
        all_tables.append(windows := batch.tables if batch.window_tables is None else batch.window_tables)
        contents["window_slots"] = windows[sequences, index] * BLOCK_TOKENS + offset if stores else slots
        shift = entries * (np.array(Jobs._fields) == "table")
        contents |= {f"window_{name}": contents[name] + shift for name in contents if name.endswith("_jobs")}
        entries *= 2
    if bucket.state_jobs:
        contents["state_jobs"] = _cut_states(batch.starts, batch.state_sources if stores else None, padding)
        if stores and batch.state_targets is not None:
            contents["state_targets"] = batch.state_targets
    for name, size in [*((name, values.size) for name, values in contents.items()), ("tables", entries)]:
        if size > len(buffer[sections[name]]):
            raise ValueError(f"the batch's {name} do not fit {bucket} in a buffer of {len(buffer)}")
    head: int = sections["tables"].start
    buffer[:head] = 0
    buffer[sections["slots"]] = buffer[sections["window_slots"]] = buffer[sections["logit_slots"]] = -1
    buffer[sections["state_targets"]] = NO_STATE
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
    jobs = Jobs(rows[run] + skipped, queries, position, tables[run], zeros, lengths[run], zeros, zeros, zeros)
    in_prompt = (
        skipped < np.array([sdpa_tokens(count) for count in np.where(counts == lengths, counts, 0).tolist()])[run]
    )
    return np.array(jobs).T[np.lexsort((-(position + queries), in_prompt))]


def _cut_decodes(runs: Integers, bucket: Bucket) -> tuple[Integers, Integers]:
    """Splits the decodes' keys, as in flash-decoding, into [jobs, JOB_FIELDS] and [merges, MERGE_FIELDS].

    `runs` is [4, sequences]: first rows, rows, lengths and tables. The longest come first, and so do the partial jobs.
    Splits are as short as the spare jobs allow. Fixed splits may outnumber those: then a row's first job takes
    several, and merges them itself in the order that the merge kernel would.
    """
    runs = runs[:, np.argsort(-runs[2], kind="stable")]
    sequence, before = _pieces(runs[1])
    first_rows, sizes, lengths, tables = runs[:, sequence]
    rows, after = first_rows + before, sizes - 1 - before
    total, spare = max(int(lengths.sum()), 1), max(bucket.spare_jobs, 1)
    split = FIXED_SPLIT if bucket.deterministic else _ceil(total, spare * MIN_SPLIT) * MIN_SPLIT
    splits = np.maximum(-(-lengths // split), 1)
    counts = np.minimum(splits, 1 + lengths * spare // total)
    run, piece = _pieces(counts)
    last = piece + (splits - counts)[run]
    start, stop = np.where(piece > 0, last * split, 0), np.minimum((last + 1) * split, lengths[run])
    position, partial = lengths - 1 - after, counts * (counts > 1)
    jobs = Jobs(
        rows[run], np.ones_like(run), position[run], tables[run], start, stop, partial[run], before[run], after[run]
    )
    return np.array(jobs).T, np.array([rows, np.cumsum(counts) - counts, counts]).T[counts > 1]


def _cut_states(starts: Integers, sources: Integers | None, padding: int) -> Integers:
    """Returns [jobs, STATE_FIELDS]. The longest are first, since a recurrence takes its rows one after another."""
    counts = np.diff(starts)
    run, piece = _pieces(-(-counts // JOB_TOKENS))
    before, zeros = piece * JOB_TOKENS, np.zeros_like(piece)
    slots = zeros + NO_STATE if sources is None else sources[run]
    jobs = StateJobs(starts[run] + before, before, counts[run] - before, slots, zeros)
    ordered = np.array(jobs).T[np.argsort(-jobs.left, kind="stable")]
    return np.vstack([ordered, [starts[-1], 0, 0, NO_STATE, padding]]) if padding else ordered


def _pieces(counts: Integers) -> tuple[Integers, Integers]:
    """Numbers each owner's pieces: counts [2, 1] give the owners [0, 0, 1] and the places [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
