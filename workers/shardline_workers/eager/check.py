"""Checks a loaded model's paged, batched and chunked passes against transformers' own pass over a whole text."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline_kernels.ops import BLOCK_TOKENS, Batch
from shardline_workers.eager.attention import PagedModel
from shardline_workers.eager.skeleton import use_attention

TEXTS = 3
CHUNKS = (4, 2, 1, 1, 1)  # each text's, in one block
# Of the logits' spread. Rounding stays well below these, and a lost state or position gives more.
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.15}


@torch.no_grad()
def paging_error(model: Any, vocab_size: int, positions: int, device: torch.device) -> float:
    """Returns the median relative error of a row of logits. A median, since rounding may change a token's experts."""
    ends = np.unique(np.minimum(np.cumsum(CHUNKS), min(positions, BLOCK_TOKENS))).tolist()
    tokens = np.random.default_rng(0).integers(vocab_size // 8, max(vocab_size // 2, 1), (TEXTS, ends[-1]), np.int32)
    use_attention(model, "eager")
    own: Tensor = model(input_ids=torch.tensor(tokens, device=device).long(), use_cache=False).logits.float()
    use_attention(model)
    paged, tables = PagedModel(model, TEXTS, device), np.arange(TEXTS, dtype=np.int32)[:, None]
    errors = []
    for start, end in zip([0, *ends], ends, strict=False):
        rows = np.arange(TEXTS * (end - start) + 1, dtype=np.int32)
        places = np.tile(np.arange(start, end, dtype=np.int32), TEXTS)
        batch = Batch.plain(tokens[:, start:end].flatten(), places, rows[:: end - start], tables, rows[:-1])
        wanted = own[:, start:end].flatten(0, 1)
        errors.append((paged(batch) - wanted).std(-1) / wanted.std(-1).clamp(min=1e-20))
    return float(torch.cat(errors[1:] or errors).median())
