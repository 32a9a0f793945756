"""A seeded problem for each family of GEMM, which knows how to call it and what must come out.

    case = Dense("cuda", 100, 256, 512, c="in_place").lay_out(scale_a="column_aligned")
    case.run()  # Poisons `d`, calls the public function, and checks every element of `d` and the memory around it.

The tensors are plain attributes, which a test may replace or edit: the expected result is worked out when it is needed,
and shares no code with `deep_gemm.reference`. With `operands="bf16"` a case calls the BF16 function, with no scales.
"""

from itertools import accumulate

import torch

import deep_gemm
from tests.support.checks import Expected, assert_guards_intact, assert_matches, product
from tests.support.mxfp4 import checkpoint, decoded
from tests.support.settings import group_alignment
from tests.support.tensors import Source, align, bits, blank, ceil_div, laid_out


def operand(data, scales):
    """As the public functions take it: a pair in FP8, and a bare tensor in BF16."""
    return data if scales is None else (data, scales)


def part(x, index):
    return None if x is None else x[index]


def transposed(x):
    return None if x is None else x.mT


class Case:
    """Subclasses set `a`, `scale_a`, `b`, `scale_b` and `d`, and define `launch` and `expected`."""

    addend = bias = routing = prepared = None
    in_place = False

    def __init__(self, device, values, seed, operands="fp8"):
        self.source, self.operands = Source(device, values, seed, operands), operands

    @property
    def lhs(self):
        return operand(self.a, self.scale_a)

    @property
    def rhs(self):
        return operand(self.b, self.scale_b) if self.prepared is None else self.prepared

    @property
    def c(self):
        return self.d if self.in_place else self.addend

    @property
    def factor_name(self):
        """An input in which the product is linear, and which torch can do arithmetic on."""
        return "b" if self.scale_b is None else "scale_b"

    @property
    def input_names(self):
        """The attributes that the call reads."""
        names = ["a", "scale_a", "b", "scale_b", "routing", "bias", "d" if self.in_place else "addend"]
        return [name for name in names if getattr(self, name) is not None]

    def lay_out(self, **layouts):
        """Move the named tensors into the given layouts."""
        for name, layout in layouts.items():
            setattr(self, name, laid_out(getattr(self, name), layout))
        return self

    def in_mxfp4(self):
        """Replaces the weights. The call gets `prepared`, and `b` holds the same values."""
        exponents = (126, 128) if self.source.kind == "integer" else (124, 127)
        self.checkpoint = checkpoint(self.b.device, *self.b.shape, exponents=exponents)
        self.prepared = deep_gemm.prepare_mxfp4(*self.checkpoint)
        self.b, self.scale_b = decoded(*self.checkpoint).float(), torch.ones_like(self.scale_b)
        return self

    def reset(self):
        if self.in_place:
            self.d.copy_(self.addend)
        else:
            bits(self.d).fill_(-1)

    def check(self):
        assert_matches(self.d, self.expected(), exact=self.source.kind == "integer")
        assert_guards_intact(self.d)

    def output(self, **options):
        """Call the GEMM, with these extra keywords, and return an unchecked copy of the result."""
        self.reset()
        assert self.launch(**options) is None
        return self.d.clone()

    def run(self, **options):
        """As `output`, but checked."""
        result = self.output(**options)
        self.check()
        return result

    def function(self, name):
        """The public function for these operands, whose type stands as {} in `name`."""
        return getattr(deep_gemm, name.format(self.operands))

    def _make_output(self, shape, dtype, device, c=None):
        assert c in (None, "separate", "in_place")
        self.d = blank(shape, dtype, device)
        self.addend = self.source.addend(dtype, *shape) if c else None
        self.in_place = c == "in_place"


class Dense(Case):
    """`a` is [M, K] and `b` is [N, K] whatever the `form`: the call gets transposed views. `bias` is a dtype."""

    def __init__(
        self, device, m, n, k, *, form="nt", dtype=torch.bfloat16, c=None, alpha=None, bias=None, block_n=128,
        block_k=128, operands="fp8", values="gaussian", seed=0,
    ):  # fmt: skip
        super().__init__(device, values, seed, operands)
        self.form, self.alpha, self.block_n, self.block_k = form, alpha, block_n, block_k
        self.a, self.scale_a = self.source.data(m, k), self.source.scales(m, ceil_div(k, block_k))
        self.b, self.scale_b = self.source.data(n, k), self.source.scales(ceil_div(n, block_n), ceil_div(k, block_k))
        self.bias = self.source.addend(bias, n) if bias else None
        self._make_output((m, n), dtype, device, c)

    def launch(self, **options):
        lhs = self.lhs if self.form[0] == "n" else operand(self.a.T, transposed(self.scale_a))
        rhs = self.rhs if self.form[1] == "t" else operand(self.b.T, transposed(self.scale_b))
        recipe = None if self.block_n == self.block_k == 128 else (1, self.block_n, self.block_k)
        keywords = {"c": self.c, "alpha": self.alpha, "bias": self.bias, "recipe": recipe} | options
        given = {name: value for name, value in keywords.items() if value is not None}
        return self.function("{}_gemm_" + self.form)(lhs, rhs, self.d, **given)

    def expected(self):
        result = product(self.a, self.scale_a, self.b, self.scale_b, self.block_n, self.block_k)
        return result.times(1 if self.alpha is None else self.alpha).plus(self.bias).plus(self.addend)


class MGrouped(Case):
    """Every row of `a` outside the groups is NaN, and so are its scales."""

    block_n = 128

    def _make_tensors(self, row_shape, groups, n, k, device):
        self._clean = self.source.data(*row_shape, k), self.source.scales(*row_shape, ceil_div(k, 128))
        self.a, self.scale_a = (None if tensor is None else tensor.clone() for tensor in self._clean)
        self.b = self.source.data(groups, n, k)
        self.scale_b = self.source.scales(groups, ceil_div(n, 128), ceil_div(k, 128))
        self._make_output((*row_shape, n), torch.bfloat16, device)

    def _assign_rows(self, spans, zero_rows=()):
        """`spans` are pairs of a group and an index of rows. The `zero_rows` of `d` must become zeros."""
        self.spans, self.zero_rows = spans, zero_rows
        self.live = torch.zeros(self.a.shape[:-1], dtype=torch.bool)
        for _, rows in spans:
            self.live[rows] = True
        self.live = self.live.to(self.a.device)
        for tensor, clean in zip((self.a, self.scale_a), self._clean, strict=True):
            if tensor is not None:
                bits(tensor).copy_(torch.where(self.live[..., None], bits(clean), -1))

    def expected(self):
        result = Expected.untouched(self.d)
        for rows in self.zero_rows:
            result.value[rows] = 0
        for group, rows in self.spans:
            a = bits(self.a)[rows].view(self.a.dtype)  # `rows` may be a list, and old torch cannot gather FP8.
            rhs = self.b[group], part(self.scale_b, group)
            result.put(rows, product(a, part(self.scale_a, rows), *rhs, self.block_n))
        return result

    def with_row_scales(self):
        """Gives every row of `b` scales of its own."""
        self.block_n, self.scale_b = 1, self.source.scales(*self.b.shape[:2], self.scale_b.shape[2])
        return self


class Contiguous(MGrouped):
    """Runs of rows with the given `sizes`, each starting at a multiple of `alignment`.

    `form` is "row_ids", "prefix_sums" or "ragged". `m` is the aligned total unless given. With row ids, `order` may
    name each run's group, or -1 for a run of padding.
    """

    def __init__(
        self, device, form, sizes, n, k, *, alignment=128, m=None, order=None, zero_padding=True, operands="fp8",
        values="gaussian", seed=0,
    ):  # fmt: skip
        super().__init__(device, values, seed, operands)
        self.form, self.zero_padding = form, zero_padding
        self.alignment = 1 if form == "ragged" else alignment
        m = sum(align(size, self.alignment) for size in sizes) if m is None else m
        groups = len(sizes) if order is None else max(order) + 1
        self._make_tensors((m,), groups, n, k, device)
        self.routing = torch.empty(m if form == "row_ids" else groups, dtype=torch.int32, device=device)
        self.route(sizes, order)

    def route(self, sizes, order=None):
        """Divide the rows anew, in the same tensors."""
        self.sizes = sizes
        *starts, total = accumulate((align(size, self.alignment) for size in sizes), initial=0)
        runs = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        groups = range(len(sizes)) if order is None else order
        spans = [(group, rows) for group, rows, size in zip(groups, runs, sizes, strict=True) if size and group >= 0]
        written = slice(None) if self.form == "row_ids" else slice(total)
        self._assign_rows(spans, [written] if self.zero_padding or self.form == "row_ids" else [])
        if self.form == "row_ids":
            routing = torch.full(self.routing.shape, -1)
            for group, rows in spans:
                routing[rows] = group
        else:
            routing = torch.tensor([rows.stop for rows in runs])
        self.routing.copy_(routing)

    def launch(self, **options):
        if self.form == "ragged":
            return self.function("m_grouped_{}_gemm_nt_ragged")(self.lhs, self.rhs, self.d, self.routing, **options)
        if self.form == "prefix_sums":
            options["use_psum_layout"] = True
        if not self.zero_padding:
            options["ensure_zero_padding"] = False
        with group_alignment(self.alignment):
            gemm = self.function("m_grouped_{}_gemm_nt_contiguous")
            return gemm(self.lhs, self.rhs, self.d, self.routing, **options)


class RowIds(Contiguous):
    """Any list of `ids`, whether or not it keeps to aligned blocks."""

    def __init__(self, device, ids, groups, n, k, **options):
        super().__init__(device, "row_ids", [0] * groups, n, k, m=len(ids), **options)
        self.assign(ids)

    def assign(self, ids):
        """Give the rows new ids, in the same tensors."""
        rows = {group: [row for row, x in enumerate(ids) if x == group] for group in range(len(self.b))}
        self._assign_rows([span for span in rows.items() if span[1]], [slice(None)])
        self.routing.copy_(torch.tensor(ids))


class Masked(MGrouped):
    """Groups with room for `capacity` rows, of which the first `sizes[g]` are live."""

    def __init__(self, device, sizes, capacity, n, k, *, operands="fp8", values="gaussian", seed=0):
        super().__init__(device, values, seed, operands)
        self.expected_m = ceil_div(sum(sizes), len(sizes))
        self._make_tensors((len(sizes), capacity), len(sizes), n, k, device)
        self.routing = torch.empty(len(sizes), dtype=torch.int32, device=device)
        self.route(sizes)

    def route(self, sizes):
        """Change the counts, in the same tensors."""
        self.sizes = sizes
        self._assign_rows([(group, (group, slice(size))) for group, size in enumerate(sizes) if size])
        self.routing.copy_(torch.tensor(sizes))

    def launch(self, expected_m=None, **options):
        hint = self.expected_m if expected_m is None else expected_m
        return self.function("m_grouped_{}_gemm_nt_masked")(self.lhs, self.rhs, self.d, self.routing, hint, **options)


class KGrouped(Case):
    """`form` is "nt", "tn", or "prefix_sums", which is tn with groups of any size that start at aligned rows."""

    def __init__(
        self, device, form, sizes, m, n, *, dtype=torch.float32, c="in_place", block_k=128, alignment=128,
        operands="fp8", values="gaussian", seed=0,
    ):  # fmt: skip
        super().__init__(device, values, seed, operands)
        self.form, self.block_k, self.alignment = form, block_k, alignment
        k, blocks = sum(self._extents(sizes)), sum(ceil_div(size, block_k) for size in sizes)
        if form == "nt":
            self.a, self.scale_a = self.source.data(m * k), self.source.scales(m, blocks)
            self.b, self.scale_b = self.source.data(n * k), self.source.scales(n, blocks)
        else:
            self.a, self.scale_a = self.source.data(k, m), self.source.scales(blocks, m)
            self.b, self.scale_b = self.source.data(k, n), self.source.scales(blocks, n)
        self._make_output((len(sizes), m, n), dtype, device, c)
        self.routing = torch.empty(len(sizes), dtype=torch.int32, device=device)
        self.route(sizes)

    def route(self, sizes):
        """Divide K anew, in the same tensors."""
        self.sizes, self.ks_cpu = sizes, self._extents(sizes)
        self._starts = list(accumulate(self.ks_cpu, initial=0))[:-1]
        ends = [start + size for start, size in zip(self._starts, sizes, strict=True)]
        self.routing.copy_(torch.tensor(ends if self.form == "prefix_sums" else sizes))
        if self.form == "prefix_sums":
            for end in ends:
                for data in (self.a, self.b):
                    bits(data)[end : align(end, self.alignment)] = 0

    def launch(self, **options):
        gemm = self.function(
            "k_grouped_{}_gemm_nt_contiguous" if self.form == "nt" else "k_grouped_{}_gemm_tn_contiguous"
        )
        if self.form == "prefix_sums":
            options["use_psum_layout"] = True
        if self.block_k != 128:
            options["recipe"] = (1, 1, self.block_k)
        with group_alignment(self.alignment):
            return gemm(self.lhs, self.rhs, self.d, self.ks_cpu, self.routing, self.c, **options)

    def expected(self):
        result, first_block = Expected.untouched(self.d), 0
        for group, (start, size) in enumerate(zip(self._starts, self.sizes, strict=True)):
            blocks = slice(first_block, first_block + ceil_div(size, self.block_k))
            lhs = self._part(self.a, self.scale_a, start, size, blocks)
            rhs = self._part(self.b, self.scale_b, start, size, blocks)
            result.put(group, product(*lhs, *rhs, 1, self.block_k))
            first_block = blocks.stop
        return result.plus(self.addend)

    def _extents(self, sizes):
        return [align(size, self.alignment) if self.form == "prefix_sums" else size for size in sizes]

    def _part(self, data, scales, start, size, blocks):
        """One group of an operand, as a [channels, size] matrix and its scales."""
        if self.form == "nt":
            channels = len(scales)
            return data[channels * start : channels * (start + size)].view(channels, size), scales[:, blocks]
        return data[start : start + size].T, transposed(part(scales, blocks))


class PerHead(Case):
    """`einsum` or `fp8_einsum` of "bhr,hdr->bhd" or "bhd,hdr->bhr". `b` is [heads, N, K] whichever it is."""

    def __init__(self, device, expr, tokens, heads, n, k, *, operands="bf16", values="gaussian", seed=0):
        super().__init__(device, values, seed, operands)
        self.expr = expr
        self.a, self.scale_a = self.source.data(tokens, heads, k), self.source.scales(tokens, heads, ceil_div(k, 128))
        self.b, self.scale_b = (
            self.source.data(heads, n, k),
            self.source.scales(heads, ceil_div(n, 128), ceil_div(k, 128)),
        )
        if expr == "bhd,hdr->bhr":
            self.lay_out(b="column_major")
        self._make_output((tokens, heads, n), torch.bfloat16, device)

    def launch(self, **options):
        rhs = operand(self.b.mT, transposed(self.scale_b)) if self.expr == "bhd,hdr->bhr" else self.rhs
        einsum = deep_gemm.fp8_einsum if self.operands == "fp8" else deep_gemm.einsum
        return einsum(self.expr, self.lhs, rhs, self.d, **options)

    def expected(self):
        result = Expected.untouched(self.d)
        for head in range(len(self.b)):
            rows = slice(None), head
            result.put(rows, product(self.a[rows], part(self.scale_a, rows), self.b[head], part(self.scale_b, head)))
        return result


class BatchSum(Case):
    """`einsum("bmk,bnk->mn")`, into BF16 or onto an FP32 `d`."""

    def __init__(self, device, batch, m, n, k, *, dtype=torch.float32, values="gaussian", seed=0):
        super().__init__(device, values, seed, "bf16")
        self.a, self.b = self.source.data(batch, m, k), self.source.data(batch, n, k)
        self.scale_a = self.scale_b = None
        self._make_output((m, n), dtype, device, "in_place" if dtype == torch.float32 else None)

    def launch(self, **options):
        return deep_gemm.einsum("bmk,bnk->mn", self.a, self.b, self.d, self.c, **options)

    def expected(self):
        a, b = (x.transpose(0, 1).flatten(1) for x in (self.a, self.b))
        return product(a, None, b, None).plus(self.addend)


class SkipHeadMid(Dense):
    """A dense FP8 product whose output has an untouched gap in each head."""

    def __init__(self, device, m, heads, splits, k, **options):
        left, _, right = self.splits = splits
        super().__init__(device, m, heads * (left + right), k, **options)
        self._make_output((m, heads * sum(splits)), self.d.dtype, device)

    def launch(self, **options):
        return deep_gemm.fp8_gemm_nt_skip_head_mid(self.lhs, self.rhs, self.d, self.splits, **options)

    def expected(self):
        left, mid, right = self.splits
        columns = [
            column for column in range(self.d.shape[1]) if not left <= column % (left + mid + right) < left + mid
        ]
        result = Expected.untouched(self.d)
        result.put((slice(None), columns), super().expected())
        return result


# A small problem of every kind, as a function of the device, for the properties that all GEMMs share.
FAMILIES = {
    "few_rows": lambda device: Dense(device, 7, 256, 2048),
    "many_rows": lambda device: Dense(device, 300, 384, 512).lay_out(scale_a="column_aligned"),
    "epilogue": lambda device: Dense(device, 130, 256, 384, c="separate", alpha=0.5, bias=torch.bfloat16),
    "repacked": lambda device: Dense(device, 72, 100, 200, form="tn").lay_out(a="column_major", b="column_major"),
    "weight_gradient": lambda device: Dense(device, 200, 256, 512, block_n=1, dtype=torch.float32, c="in_place"),
    "row_ids": lambda device: Contiguous(device, "row_ids", [150, 0, 20], 256, 384),
    "prefix_sums": lambda device: Contiguous(device, "prefix_sums", [150, 0, 20], 256, 384),
    "ragged": lambda device: Contiguous(device, "ragged", [150, 0, 21], 256, 384),
    "masked": lambda device: Masked(device, [150, 0, 20], 192, 256, 384),
    "k_grouped_nt": lambda device: KGrouped(device, "nt", [256, 0, 128], 192, 256),
    "k_grouped_tn": lambda device: KGrouped(device, "tn", [256, 0, 128], 192, 256, c="separate"),
    "k_prefix_sums": lambda device: KGrouped(device, "prefix_sums", [200, 0, 77], 192, 256, c=None),
    "fine_blocks": lambda device: Dense(device, 70, 256, 256, block_n=32, block_k=32),
    "bf16_few_rows": lambda device: Dense(device, 7, 256, 256, operands="bf16"),
    "bf16_k_grouped": lambda device: KGrouped(device, "tn", [128, 0, 64], 192, 128, operands="bf16"),
    "per_head": lambda device: PerHead(device, "bhr,hdr->bhd", 70, 2, 128, 256, operands="fp8"),
}
