"""Sorts an act-order matrix's columns by group, so that the usual kernels can multiply it by permuted activations.

A rank that holds only some of a group's columns pads them to a whole number of smaller groups, each with a copy of
the scale.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_kernels.quantized import Quantized


@dataclass(frozen=True)
class ActOrder:
    """The permutation that sorts one matrix's columns, and what is needed to undo it."""

    template: Quantized  # the weight as it was, with no rows
    sources: Tensor  # int32 [sorted columns]: the column that each takes, or -1 for padding, whose activation is zero
    places: Tensor  # [inputs]: where each column goes
    copies: Tensor  # [groups]: how many sorted groups each one becomes. At least one, so that none is lost
    group: int

    @classmethod
    def of(cls, weight: Quantized) -> "ActOrder":
        """Finds the permutation and the group size that take the fewest bits. The weight's rows do not matter."""
        assert weight.index is not None
        index = weight.index.cpu().long()
        counts = index.bincount(minlength=weight.scales.shape[1])
        plane_bits = sum(8 * plane.itemsize for plane in weight.planes.values())
        options = {group: (-(-counts // group)).clamp(min=1) for group in (128, 64, 32)}
        group = min(options, key=lambda group: int(options[group].sum()) * (group * weight.bits + plane_bits))
        padding = options[group] * group - counts
        places = index.argsort(stable=True).argsort() + (padding.cumsum(0) - padding)[index]
        sources = torch.full((int(options[group].sum()) * group,), -1, dtype=torch.int32)
        sources[places] = torch.arange(len(index), dtype=torch.int32)
        template = weight.rows(torch.arange(0)).to("cpu")
        return cls(template, sources, places, options[group], group)

    def apply(self, weight: Quantized) -> Quantized:
        """Sorts the columns of any of the weight's rows, in host memory."""
        values = torch.zeros(weight.shape[0], len(self.sources), dtype=torch.int8)
        values[:, self.places] = weight.values.view(torch.int8)
        return weight.with_values(
            values.view(weight.values.dtype),
            lambda _, plane: plane.repeat_interleave(self.copies, 1),
            group=self.group,
            index=None,
        )

    def undo(self, weight: Quantized) -> Quantized:
        values = weight.values.view(torch.int8)[:, self.places].view(weight.values.dtype)
        firsts = self.copies.cumsum(0) - self.copies
        return weight.with_values(
            values, lambda _, plane: plane[:, firsts], group=self.template.group, index=self.template.index
        )
