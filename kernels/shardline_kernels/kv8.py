"""Defines the 8-bit KV cache, int8 or fp8, and reads and writes it in plain torch.

Each head's key and each head's value is stored as a one-byte code for each number, and one float32 scale that sends its
largest magnitude to the largest code. No two tokens share a scale, so a token's bytes depend on nothing but itself,
and no two heads do, so they are the same at any TP size. A latent vector has two scales: one for its normalized part,
and one for its rotated key, which is often far larger.

A few channels of a key are much larger than the rest, and would leave the others few codes. So after RoPE, `store_kv`
applies `hadamard` to each key and each query. That spreads every channel over the head, and leaves their dot product as
it was.

A cache's tensor has the codes' dtype, and its last dimension is wider by the scales' bytes. In this file's layout, the
scales follow their own vector. The CPU and CUDA back ends put a page's 16 scales after all of its codes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.quantized import FP8

KV_DTYPES = {"int8": torch.int8, "fp8": FP8}  # by their names in --kv-dtype
LARGEST_CODES = {torch.int8: 127.0, FP8: 448.0}
SCALE_BYTES = 4
LATENT_SCALE_BYTES = 16  # two scales, and zeros that keep the next vector aligned


def scale_bytes(dtype: torch.dtype, latent: bool = False) -> int:
    """Counts the bytes that follow each vector in a cache of that dtype, which are none unless it has 8 bits."""
    return (LATENT_SCALE_BYTES if latent else SCALE_BYTES) if dtype in LARGEST_CODES else 0


def vector_width(cache: Tensor, latent: bool = False) -> int:
    """Counts the numbers in each of a cache's vectors."""
    return cache.shape[-1] - scale_bytes(cache.dtype, latent)


def hadamard(x: Tensor) -> Tensor:
    """Applies the orthonormal Walsh-Hadamard transform to runs of the largest power of two that divides x's width."""
    size = x.shape[-1] & -x.shape[-1]
    runs: Tensor = x.unflatten(-1, (x.shape[-1] // size, size)) * size**-0.5
    for _ in range(size.bit_length() - 1):
        even, odd = runs[..., 0::2], runs[..., 1::2]
        runs = torch.cat([even + odd, even - odd], -1)
    return runs.flatten(-2)


def write(cache: Tensor, slots: Tensor, x: Tensor, rank: int | None = None) -> None:
    """Stores x in cache[slots], which has any dtype. Floats saturate. A latent cache needs its `rank`."""
    if cache.dtype not in LARGEST_CODES:
        largest = torch.finfo(cache.dtype).max
        cache[slots] = x.clamp(-largest, largest).to(cache.dtype)
        return
    if not x.numel():  # a rank may hold no heads, and torch cannot view such a tensor as bytes
        return
    parts = [x] if rank is None else x.tensor_split([rank], -1)
    codes, scales = zip(*(_quantize(part.float(), cache.dtype) for part in parts), strict=True)
    stored = torch.cat([each.contiguous().view(torch.uint8) for each in (*codes, *scales)], -1)
    cache.view(torch.uint8)[slots] = pad(stored, (0, cache.shape[-1] - stored.shape[-1]))


def read(cache: Tensor, slots: Tensor, rank: int | None = None) -> Tensor:
    """Returns what `write` stored in cache[slots], in float32."""
    if cache.dtype not in LARGEST_CODES:
        return cache[slots].float()
    codes, scales = cache.view(torch.uint8)[slots].tensor_split([vector_width(cache, rank is not None)], -1)
    scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float32)
    x = codes.view(cache.dtype).float()
    for index, part in enumerate([x] if rank is None else x.tensor_split([rank], -1)):
        part *= scales[..., index, None]
    return x


def _quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scale. A NaN is carried by the scale."""
    largest = LARGEST_CODES[dtype]
    scale = pad(x.abs(), (0, 1)).amax(-1, keepdim=True) / largest  # a latent vector may have no rotated part
    codes = (x / scale).nan_to_num().clamp(-largest, largest)
    return (codes.round() if dtype == torch.int8 else codes).to(dtype), scale
