"""Power-of-two scales packed as UE8M0: four exponents to an int32, lowest byte first, with zeros in spare bytes."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import pad

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.reference.m_grouped import aligned_spans
from deep_gemm.reference.quantize import pack_ue8m0_to_int


def by_rows(scales: Tensor, packed: Tensor, ends: Tensor | None, alignment: int) -> None:
    """`scales` is [..., rows, blocks]. With `ends`, as `aligned_spans` reads them, rows in no group become zeros."""
    rows = scales.shape[-2]
    packed.zero_()
    for start, end in [(0, rows)] if ends is None else aligned_spans(ends, alignment, rows):
        packed[..., start:end, :] = _packed(scales[..., start:end, :])


def by_k_groups(scales: Tensor, packed: Tensor, spans: list[tuple[int, int]], block_k: int) -> None:
    """`scales` is [blocks, rows] and `packed` [words, rows]. Each span of K starts a new block and a new word.

    Blocks that `scales` lacks count as zeros, and words that `packed` has no room for are dropped.
    """
    packed.zero_()
    for start, end in spans:
        blocks = ceil_div(end - start, block_k)
        words = _packed(scales[:blocks].T).T[: len(packed)]
        packed[: len(words)] = words
        scales, packed = scales[blocks:], packed[ceil_div(blocks, 4) :]


def _packed(scales: Tensor) -> Tensor:
    return pack_ue8m0_to_int(pad(scales.detach(), (0, -scales.shape[-1] % 4)))
