"""The operation behind the K-grouped GEMMs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from deep_gemm.configs import group_maps, grouped, repack
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import BF16_TN, FP8_PER_ROW
from deep_gemm.configs.gemm import Gemm, KGroups, Operand
from deep_gemm.configs.launch import Arg, Scratch, Step
from deep_gemm.configs.params import BLOCK, GroupLayout, LayoutKind
from deep_gemm.configs.problem import Problem
from deep_gemm.ops.call import Call, view_of
from deep_gemm.ops.checks import FLOAT_DTYPES, MAX_SIZE, TMA_ALIGNMENT
from deep_gemm.ops.gemm import operands, planning
from deep_gemm.ops.operation import operation
from deep_gemm.ops.strides import aligned_copy, dense_copy, fits_tma
from deep_gemm.reference import k_grouped as reference


@operation("k_grouped_gemm", aliases=lambda _: {"layout": "grouped_layout"}, writes=("d",))
def gemm(
    call: Call,
    a: Tensor,
    scale_a: Tensor | None,
    format_a: str,
    b: Tensor,
    scale_b: Tensor | None,
    format_b: str,
    d: Tensor,
    c: Tensor | None,
    layout: Tensor,
    alpha: float,
    ks: Sequence[int],
    blocks: Sequence[int],
    flat: bool,
    prefix_sums: bool,
    op: str,
) -> None:
    """`flat` operands are runs of K-major matrices, and others are [K, rows]. `ks` changes too often to plan for."""
    scaled = format_b != "bf16"
    block_k = _check_recipe(call, blocks, flat) if scaled else BF16_TN.a.block_k
    _check_groups(call, d, c, layout, ks, flat, prefix_sums)
    if d.numel() == 0:
        return
    k, k_blocks = _check_sizes(call, () if prefix_sums else ks, block_k, flat, scaled)
    if not call.on_gpu:
        if flat and scale_a is not None and scale_b is not None:
            return reference.nt(a, scale_a, b, scale_b, d, c, layout, alpha)
        return reference.tn(a, scale_a, b, scale_b, d, c, layout, block_k, call.alignment, prefix_sums, alpha)
    if c is not None and c.stride(-1) != 1:
        return call.again(c=dense_copy(c))

    kind = LayoutKind.ENDS if prefix_sums else LayoutKind.SIZES
    own_maps = k_blocks > 0 and (flat or not scaled)
    group_layout = GroupLayout(Arg("layout"), kind, len(d), k, call.alignment)
    groups = KGroups(group_layout, block_k, k_blocks, Arg("maps") if own_maps else None)
    lhs, rhs = (_as_matrix(x, rows, k_blocks, flat, scaled) for x, rows in ((a, d.shape[1]), (b, d.shape[2])))
    key = call.layouts, groups, flat
    call.run_by_key(key, lambda: _steps(call, lhs, rhs, groups), a=lhs.data_ptr(), b=rhs.data_ptr())


def _as_matrix(x: Tensor, rows: int, k_blocks: int, flat: bool, scaled: bool) -> Tensor:
    """An operand as [rows, K]. For a flat one that is only a pattern, which each group's tensor map corrects."""
    if k_blocks == 0:  # A tensor map cannot be empty.
        return x.new_zeros(rows, 16) if scaled else aligned_copy(x.new_zeros(1, rows)).T
    if flat:
        return (x.clone() if x.data_ptr() % TMA_ALIGNMENT else x).view(rows, -1)
    return (x if scaled or fits_tma(x) else aligned_copy(x)).T


def _steps(call: Call, a: Tensor, b: Tensor, groups: KGroups) -> list[Step]:
    steps: list[Step] = [Scratch("maps", len(call["d"]) * group_maps.GROUP_BYTES)] if groups.maps else []

    def operand(name: str, x: Tensor) -> Operand:
        data = view_of(name, x)
        if call[f"format_{name}"] == "bf16":
            return Operand(BF16_TN.a, data)
        scales = call[f"scale_{name}"]
        if not call["flat"] and isinstance(groups.k_blocks, int) and groups.k_blocks:
            # FP8 must be K-major, so each block of scales gets columns of its own in a transposed copy.
            scratch, copy = repack.scratch_for(f"{name}_copy", data, groups.k_blocks * BLOCK)
            steps.extend([scratch, repack.k_major_groups(data, copy, groups.layout, groups.block_k)])
            data = copy
        return Operand(FP8_PER_ROW.a, data, view_of(f"scale_{name}", scales if call["flat"] else scales.T))

    product = Gemm(operand("a", a), operand("b", b), planning.linear_output(call), groups)
    problem = Problem.of(product, len(a), call.limits)
    return [*steps, *planning.chosen(problem, grouped.choose_k_grouped(problem)).launches(product)]


def _check_recipe(call: Call, blocks: Sequence[int], flat: bool) -> int:
    """Returns the length of K that shares a scale."""
    allowed = [operands.ROW_SCALES] if flat else [operands.ROW_SCALES, (1, 1, 32)]
    return operands.check_recipe(call.check, blocks, operands.ROW_SCALES, allowed).a.block_k


def _check_groups(
    call: Call, d: Tensor, c: Tensor | None, layout: Tensor, ks: Sequence[int], flat: bool, prefix_sums: bool
) -> None:
    check = call.check
    if flat and prefix_sums:
        raise check.fail("`use_psum_layout` is True, but the groups' matrices have no gaps and need False")
    check.tensor("d", d, FLOAT_DTYPES, 3)
    check.groups("d", len(d))
    check.output(d, d.shape, c)
    check.indices("grouped_layout", layout, len(d), "an entry for each group of `d` needs")
    if ks and (len(ks) != len(d) or min(ks) < 0 or (flat and any(size % 16 for size in ks))):
        rule = "multiples of 16" if flat else "not negative"
        raise check.fail(f"`ks_cpu` is {list(ks)}, but needs {len(d)} sizes that are {rule}")
    for name in "ab":
        operands.check_operand(call, name, None if flat else 2)
        if flat:
            check.contiguous(name, call[name])


def _check_sizes(call: Call, ks: Sequence[int], block_k: int, flat: bool, scaled: bool) -> tuple[int, int]:
    """Returns the total K, and the most blocks that the groups can have together."""
    check, a, (groups, m, n) = call.check, call["a"], call["d"].shape
    k = sum(ks) if ks else a.numel() // m if flat else len(a)
    if k > MAX_SIZE or (flat and k % 16):
        raise check.fail(f"the groups of `a` have a total K of {k}, but need a multiple of 16 up to {MAX_SIZE}")
    reason = f"`d` of shape {groups, m, n} and a total K of {k}{' in `ks_cpu`' if ks else ''} need"
    for name, rows in ("a", m), ("b", n):
        check.shape(name, call[name].view(-1) if flat else call[name], (rows * k,) if flat else (k, rows), reason)
    if not scaled:
        return k, k and ceil_div(k, block_k) + groups
    k_blocks = sum(ceil_div(size, block_k) for size in ks) if ks else call["scale_a"].shape[1 if flat else 0]
    if k_blocks * BLOCK > MAX_SIZE:
        raise check.fail(f"the scales of `a` have {k_blocks} blocks of K, but at most {MAX_SIZE // BLOCK} fit")
    for name, rows in ("scale_a", m), ("scale_b", n):
        check.shape(name, call[name], (rows, k_blocks) if flat else (k_blocks, rows), reason)
    return k, k and k_blocks
