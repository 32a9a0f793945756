"""Seeded operands, and tensors in every layout that callers use, surrounded by poison."""

import torch

FP8 = torch.float8_e4m3fn
POISON = 0xFF  # Bytes of this value are a NaN in every float dtype, and not the NaN that GPU arithmetic makes.
GUARD_BYTES = 4096


def ceil_div(x, y):
    return -(-x // y)


def align(x, y):
    return ceil_div(x, y) * y


def awkward_size(rng, limit):
    """Mostly at, or next to, a multiple of some tile's side."""
    step = rng.choice([1, 8, 16, 64, 128])
    return max(1, step * rng.randint(1, limit // step) + rng.choice([0, 0, 0, -1, 1]))


# The row stride, column stride and offset of a matrix in each layout. `unit` elements make 16 bytes.
LAYOUTS = {
    "row_major": lambda rows, columns, unit: (columns, 1, 0),
    "row_slice": lambda rows, columns, unit: (align(columns, unit) + 3 * unit, 1, unit),
    "row_odd_pitch": lambda rows, columns, unit: (align(columns, unit) + 1, 1, 0),
    "row_odd_base": lambda rows, columns, unit: (columns, 1, 1),
    "column_major": lambda rows, columns, unit: (1, rows, 0),
    "column_aligned": lambda rows, columns, unit: (1, align(rows, unit), 0),
    "column_odd_slice": lambda rows, columns, unit: (1, align(rows, unit) + 7, 3),
    "scattered": lambda rows, columns, unit: (3 * columns + 1, 3, 2),
}
SCALE_LAYOUTS = list(LAYOUTS)
DATA_LAYOUTS = [name for name in LAYOUTS if name != "scattered"]
OUTPUT_LAYOUTS = [name for name in LAYOUTS if name.startswith("row")]


def blank(shape, dtype, device, layout="row_major"):
    """A poisoned tensor of one to three dimensions, with more poison before it, after it and between its rows."""
    groups, rows, columns = (1, 1, *shape)[-3:]
    row_stride, column_stride, offset = LAYOUTS[layout](rows, columns, 16 // dtype.itemsize)
    group_stride = columns * column_stride if layout.startswith("column") else rows * row_stride
    size = align((offset + groups * group_stride) * dtype.itemsize, GUARD_BYTES) + 2 * GUARD_BYTES
    memory = torch.full((size,), POISON, dtype=torch.uint8, device=device).view(dtype)
    strides = (group_stride, row_stride, column_stride)[-len(shape) :]
    return memory.as_strided(shape, strides, GUARD_BYTES // dtype.itemsize + offset)


def laid_out(tensor, layout="row_major"):
    """A copy in the given layout. A kernel that uses anything from outside the copy gets NaN."""
    return blank(tensor.shape, tensor.dtype, tensor.device, layout).copy_(tensor)


def bits(tensor):
    """A view as integers, for which equality means the same bits, and poison is -1."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def storage_bytes(tensor):
    """All the memory that a tensor is a view of, guards included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Source:
    """Seeded random tensors of one of three kinds.

    gaussian: data fills the range of E4M3, and scales spread over 4x, so that a misplaced one shows.
    positive: the same without signs, so that errors of truncation add up and do not cancel.
    integer: small integers and power-of-two scales, for which every step before the last rounding is exact.

    With `operands="bf16"` the data is of about the size that scaled FP8 data stands for, and scales are None.
    """

    def __init__(self, device, kind="gaussian", seed=0, operands="fp8"):
        self.kind, self._dtype = kind, {"fp8": FP8, "bf16": torch.bfloat16}[operands]
        self._options = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def data(self, *shape):
        if self.kind == "integer":
            return self._integers(-3, 3, shape).to(self._dtype)
        values = torch.randn(shape, **self._options).mul_(100 if self._dtype == FP8 else 1).clamp_(-448, 448)
        return (values.abs_() if self.kind == "positive" else values).to(self._dtype)

    def scales(self, *shape):
        if self._dtype != FP8:
            return None
        if self.kind == "integer":
            return torch.tensor([0.5, 1.0, 2.0], device=self._options["device"])[self._integers(0, 2, shape).long()]
        return torch.exp2(torch.rand(shape, **self._options) * 2 - 8)

    def addend(self, dtype, *shape):
        """Values for `c` or `bias`, about as large as a product."""
        if self.kind == "integer":
            return self._integers(-100, 100, shape).to(dtype)
        return (torch.randn(shape, **self._options) * 8).to(dtype)

    def _integers(self, low, high, shape):
        return torch.randint(low, high + 1, shape, dtype=torch.float32, **self._options)
