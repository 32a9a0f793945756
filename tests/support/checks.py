"""Comparing an output, element by element, with an FP64 product of the dequantised inputs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.tensors import POISON, bits, ceil_div, storage_bytes


class Expected(NamedTuple):
    """What an output should hold, in FP64. NaN means that the element must keep its poison."""

    value: torch.Tensor
    slack: torch.Tensor  # The error allowed before the final rounding.

    @staticmethod
    def untouched(d):
        value = torch.full(d.shape, torch.nan, dtype=torch.float64, device=d.device)
        return Expected(value, torch.zeros_like(value))

    def put(self, index, part):
        self.value[index], self.slack[index] = part

    def times(self, alpha):
        return Expected(self.value * alpha, self.slack * abs(alpha))

    def plus(self, addend):
        if addend is None:
            return self
        return Expected(self.value + addend.double(), self.slack + 2**-22 * addend.double().abs())


def dequantized(data, scales, block_rows=1, block_k=128):
    rows, k = data.shape
    return data.double() * scales.repeat_interleave(block_rows, 0)[:rows].repeat_interleave(block_k, 1)[:, :k]


def product(a, scale_a, b, scale_b, block_n=128, block_k=128):
    """The product of `a` [M, K] and `b` [N, K], with the error that Hopper's tensor cores may make.

    They truncate each term 13 bits below the largest value in the sum. With mixed signs the errors mostly cancel; with
    one sign they add up to about 0.1% of the result. BF16 operands, whose scales are None, lose at most the last
    bit of the FP32 sum in each step of 16 terms.
    """
    if scale_a is None:
        x, y = a.double(), b.double()
        return Expected(x @ y.T, 2**-23 * (8 + a.shape[1] / 16) * (x.abs() @ y.abs().T))
    x, y = dequantized(a, scale_a, 1, block_k), dequantized(b, scale_b, block_n, block_k)
    value = x @ y.T
    return Expected(value, 2**-11 * (x.abs() @ y.abs().T) + 2**-8 * value.abs())


def assert_matches(d, expected, exact=False):
    """Every element of `d` is within the slack and one rounding of its value. With `exact` there is no slack."""
    assert d.shape == expected.value.shape
    if exact:
        value, allowed = expected.value.float().to(d.dtype).double(), 0.0
    else:
        limits = torch.finfo(d.dtype)
        value = expected.value
        allowed = expected.slack + limits.eps / 2 * (value.abs() + expected.slack + limits.smallest_normal)
    right = torch.where(value.isnan(), bits(d) == -1, (d.double() - value).abs() <= allowed)
    if not right.all():
        raise AssertionError(_report(d.cpu(), value.cpu(), ~right.cpu()))


def assert_same_bits(got, expected, label=""):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    wrong = bits(got) != bits(expected)
    if wrong.any():
        raise AssertionError(f"different bits {label}\n{_report(got.cpu(), expected.cpu().double(), wrong.cpu())}")


def assert_guards_intact(d):
    """Nothing was written around a tensor made by `blank`, or between its rows."""
    memory = storage_bytes(d).clone()
    bits(memory.view(d.dtype)).as_strided(d.shape, d.stride(), d.storage_offset()).fill_(-1)
    written = memory != POISON
    if written.any():
        offsets = (written.nonzero().flatten() // d.element_size() - d.storage_offset()).unique().tolist()
        raise AssertionError(
            f"{len(offsets)} elements were written outside d (shape {tuple(d.shape)}, strides {d.stride()}), "
            f"at these offsets from its start: {_ranges(offsets)}"
        )


def _report(got, value, wrong):
    error = (got.double() - value).abs().nan_to_num(torch.inf).masked_fill(~wrong, -1)
    worst = tuple(int(i) for i in torch.unravel_index(error.argmax(), error.shape))
    unwritten = bits(got) == -1
    symptoms = {
        "never written": unwritten,
        "written but should be untouched": value.isnan(),
        "NaN or Inf": ~got.double().isfinite() & ~unwritten,
        "zero": got.double() == 0,
    }
    lines = [
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong in {tuple(got.shape)} {got.dtype}",
        f"worst at {worst}: got {got[worst].item():.8g}, expected {value[worst].item():.8g}",
        *(f"{name}: {count}" for name, mask in symptoms.items() if (count := int((mask & wrong).sum()))),
    ]
    for name, indices in zip(["groups", "rows", "columns"][-wrong.dim() :], wrong.nonzero().T, strict=True):
        lines.append(f"{name}: {_ranges(indices.unique().tolist())}")
    return "\n".join([*lines, *_picture(wrong.reshape(-1, wrong.shape[-1]))])


def _ranges(numbers, limit=12):
    """Sorted integers as text, such as '0..63, 70, 128..191'."""
    runs = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(first) if first == last else f"{first}..{last}" for first, last in runs[:limit])
    return text if len(runs) <= limit else f"{text} and {len(runs) - limit} more runs up to {numbers[-1]}"


def _picture(wrong):
    """A map of at most 12 x 64 cells. Their sides are powers of two, so that they line up with tiles."""
    cell = [1 << (ceil_div(size, most) - 1).bit_length() for size, most in zip(wrong.shape, (12, 64), strict=True)]
    shares = F.avg_pool2d(wrong[None].float(), cell, ceil_mode=True)[0].tolist()
    lines = ["".join("." if share == 0 else "#" if share > 0.9 else "+" for share in row) for row in shares]
    legend = f"cells of {cell[0]}x{cell[1]} (. right, + partly wrong, # wrong):"
    return [legend, *(f"{row * cell[0]:>7} {line}" for row, line in enumerate(lines))]
