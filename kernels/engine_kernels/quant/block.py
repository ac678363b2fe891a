"""Block-quantised weights: kept in 4 or 8 bits, and dequantised for each use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor


@dataclass(frozen=True)
class BlockQuantized:
    """A matrix [out, in], or a stack of them: each value is a table's entry times its block's scale.

    Blocks lie within a row, so rows can be reordered and joined with no loss.
    """

    form: str  # nf4, fp4, fp8 or int8
    table: Tensor  # fp32 [256, 1 or 2]: the values that each byte stands for
    codes: Tensor  # uint8 [..., out, in / 1 or 2]
    scales: Tensor  # fp32 [..., out, in / block]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.table.shape[1]

    @property
    def block(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice | Tensor) -> "BlockQuantized":
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def __setitem__(self, index: int | slice, other: "BlockQuantized") -> None:
        self.codes[index], self.scales[index] = other.codes, other.scales

    def to(self, device: torch.device) -> "BlockQuantized":
        return BlockQuantized(self.form, self.table.to(device), self.codes.to(device), self.scales.to(device))


Part = Tensor | BlockQuantized
Matrix = Part | list[Part]
"""A list holds consecutive rows that are stored in different forms."""


def parts_of(weight: Matrix) -> list[Part]:
    """The matrix as a list of one or more parts."""
    return weight if isinstance(weight, list) else [weight]


def form_of(part: Part) -> tuple[str, int] | None:
    """Parts can be joined or stacked when this is equal."""
    return (part.form, part.block) if isinstance(part, BlockQuantized) else None


def join(parts: list[Part]) -> Matrix:
    """Concatenate the parts' rows, merging neighbours that are in the same form."""
    joined = [_concatenate(list(alike)) for _, alike in groupby(parts, form_of)]
    return joined if len(joined) > 1 else joined[0]


def _concatenate(parts: list) -> Part:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return replace(
        parts[0], codes=torch.cat([p.codes for p in parts]), scales=torch.cat([p.scales for p in parts])
    )


def dequantize(part: BlockQuantized, out: Tensor) -> None:
    """Write the part's values to `out`, which is contiguous and of the same shape."""
    values = part.table.index_select(0, part.codes.flatten().int())  # MPS has no float8 type
    out.copy_(values.view(*part.scales.shape, -1).mul_(part.scales[..., None]).view(out.shape))


def expand(
    weight: Matrix, dtype: torch.dtype, dequantize: Callable[[BlockQuantized, Tensor], None] = dequantize
) -> Tensor:
    """The matrix as a plain tensor, with each quantised part dequantised."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    parts = parts_of(weight)
    device = next(part.codes.device for part in parts if isinstance(part, BlockQuantized))
    out = torch.empty(sum(map(len, parts)), parts[0].shape[1], dtype=dtype, device=device)
    for part, rows in zip(parts, out.split([len(part) for part in parts]), strict=True):
        if isinstance(part, BlockQuantized):
            dequantize(part, rows)
        else:
            rows.copy_(part)
    return out
