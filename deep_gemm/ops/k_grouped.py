"""Weight gradients of experts: groups along K, each with its own output matrix."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.configs import grouped
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import BF16
from deep_gemm.configs.gemm import KGroups
from deep_gemm.configs.params import BLOCK, GroupLayout, LayoutKind
from deep_gemm.configs.problem import Problem
from deep_gemm.ops import arguments, gemm_plan, repack
from deep_gemm.ops.arguments import Epilogue, Operand, Pair, Recipe, unpack
from deep_gemm.ops.checks import MAX_SIZE, OUTPUT_DTYPES, Checker
from deep_gemm.ops.gemm import Gemm, aligned_copy, fits_tma
from deep_gemm.ops.library import operator
from deep_gemm.reference import k_grouped as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Plan

_plans = settings.plan_cache()


def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Epilogue = None,
) -> None:
    """`d[g] = c[g] + a_g @ b_g.T`, where `a` is a flat run of row-major `[M, k_g]` slabs and `b` of `[N, k_g]` slabs.

    `grouped_layout` holds the sizes k_g, which are multiples of 16. `ks_cpu` may repeat them, to have them checked.
    Scales are `[M or N, sum of ceil(k_g / 128)]`.
    """
    op = "k_grouped_fp8_gemm_nt_contiguous"
    blocks = arguments.blocks_of(op, recipe or (1, 1, 128), None, None)
    call(op, unpack(op, "a", a), unpack(op, "b", b), d, ks_cpu, grouped_layout, c, blocks, use_psum_layout, epilogue)


def k_grouped_fp8_gemm_tn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: Epilogue = None,
) -> None:
    """`d[g] = c[g] + a_g.T @ b_g`, where the groups divide the rows of `a` `[K, M]` and `b` `[K, N]`.

    `grouped_layout` holds their sizes or, with `use_psum_layout`, the ends of groups that start at multiples of the
    alignment. Scales are `[sum of ceil(k_g / recipe[2]), M or N]`. Both operands are transposed into scratch first.
    """
    op = "k_grouped_fp8_gemm_tn_contiguous"
    blocks = arguments.blocks_of(op, recipe or (1, 1, 128), None, None)
    call(op, unpack(op, "a", a), unpack(op, "b", b), d, ks_cpu, grouped_layout, c, blocks, use_psum_layout, epilogue)


def call(
    op: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sequence[int] | None,
    layout: Tensor,
    c: Tensor | None,
    blocks: Sequence[int],
    prefix_sums: bool,
    epilogue: Epilogue,
) -> None:
    (_k_grouped_gemm.traced if torch.compiler.is_compiling() else _k_grouped_gemm.eager)(
        *a,
        *b,
        arguments.tensor(op, "d", d),
        arguments.optional_tensor(op, "c", c),
        arguments.tensor(op, "grouped_layout", layout),
        arguments.integers(op, "ks_cpu", ks) if ks is not None else [],
        arguments.alpha_of(op, None, epilogue),
        blocks,
        bool(prefix_sums),
        op,
    )


@operator("k_grouped_gemm", mutates=("d",))
def _k_grouped_gemm(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    c: Tensor | None,
    layout: Tensor,
    ks: Sequence[int],
    alpha: float,
    blocks: Sequence[int],
    prefix_sums: bool,
    op: str,
) -> None:
    gemm, slabs = Gemm(a, scale_a, b, scale_b, d, c), "_nt_" in op
    _check(gemm, layout, ks, blocks, slabs, prefix_sums, op)
    on_gpu, block_k = device.runs_kernels(op, d.device), blocks[1] if blocks else BF16.a.block_k
    if d.numel() == 0:
        return
    if not on_gpu:
        if slabs and scale_a is not None and scale_b is not None:
            return reference.nt(a, scale_a, b, scale_b, d, c, layout, alpha)
        return reference.tn(a, scale_a, b, scale_b, d, c, layout, block_k, settings.alignment, prefix_sums, alpha)

    k = a.numel() // d.shape[1]
    gemm = _as_one_product(gemm, layout, block_k, slabs, prefix_sums)
    k_blocks = 0 if k == 0 else ceil_div(k, block_k) + len(d) if gemm.scale_a is None else gemm.scale_a.shape[1]
    gemm, own_maps = gemm.for_kernels(), k > 0 and (slabs or not blocks)
    groups = LayoutKind.ENDS if prefix_sums else LayoutKind.SIZES, len(d), k, settings.alignment
    key = gemm.signature(), groups, k_blocks, block_k, own_maps
    if (plans := _plans.get(key)) is None:
        gemm_plan.remember(_plans, key, plans := _plan(gemm, groups, k_blocks, block_k, own_maps))
    maps = torch.empty(len(d), 2, 128, dtype=torch.uint8, device=d.device) if own_maps else None
    for plan in plans:
        gemm_plan.launch(plan, gemm, alpha, layout, maps)


def _as_one_product(gemm: Gemm, layout: Tensor, block_k: int, slabs: bool, prefix_sums: bool) -> Gemm:
    """Operands as [M or N, K]. For slabs that is only a pattern, which each group's tensor maps correct."""
    a, scale_a, b, scale_b, d, c, _ = gemm
    if slabs:
        a, b = (x.clone() if x.data_ptr() % 16 else x for x in (a, b))
        return gemm._replace(a=a.view(d.shape[1], -1 if a.numel() else 0), b=b.view(d.shape[2], -1 if b.numel() else 0))
    if scale_a is None or scale_b is None:
        a, b = (
            x if fits_tma(x) and len(x) else aligned_copy(x if len(x) else x.new_zeros(1, x.shape[1])) for x in (a, b)
        )
        return gemm._replace(a=a.T, b=b.T)
    a, b = (repack.k_major_groups(x, layout, block_k, settings.alignment, prefix_sums, len(scale_a)) for x in (a, b))
    return Gemm(a, scale_a.T, b, scale_b.T, d, c)


def _plan(gemm: Gemm, groups: tuple[int, int, int, int], k_blocks: int, block_k: int, own_maps: bool) -> list[Plan]:
    layout = GroupLayout(gemm_plan.LAYOUT, LayoutKind(groups[0]), *groups[1:])
    k_groups = KGroups(layout, block_k, k_blocks, gemm_plan.EXTRA if own_maps else None)
    described = gemm_plan.describe(gemm, (1, BLOCK, 1, BLOCK), k_groups)
    tactic = grouped.choose_k_grouped(Problem.of(described, gemm.d.shape[1], gemm.limits()))
    return [gemm_plan.plan_gemm(gemm, described, tactic)]


def _check(
    gemm: Gemm, layout: Tensor, ks: Sequence[int], blocks: Sequence[int], slabs: bool, prefix_sums: bool, op: str
) -> None:
    a, scale_a, b, scale_b, d, c, _ = gemm
    check = Checker(op, a)
    if blocks:
        check.recipe(blocks, (1, 1, 128), *([] if slabs else [(1, 1, 32)]))
    if slabs and prefix_sums:
        raise check.fail("`use_psum_layout` is True, but slabs have no gaps and need False")
    check.tensor("`d`", d, OUTPUT_DTYPES, 3)
    groups, m, n = d.shape
    check.groups("d", groups)
    check.output(d, d.shape, c)
    check.indices("grouped_layout", layout, groups, "an entry for each group of `d` needs")
    if ks and (len(ks) != groups or min(ks) < 0 or (slabs and any(size % 16 for size in ks))):
        rule = "multiples of 16" if slabs else "not negative"
        raise check.fail(f"`ks_cpu` is {list(ks)}, but needs {groups} sizes that are {rule}")
    for name, x, scales in (("a", a, scale_a), ("b", b, scale_b)):
        check.operand(name, x, scales, None if slabs else 2)
        if slabs and not x.is_contiguous():
            raise check.fail(f"`{name}` has strides {x.stride()}, but must be contiguous")
    if m == 0 or n == 0:
        return

    sizes_known = bool(ks) and not prefix_sums
    k = sum(ks) if sizes_known else a.numel() // m if slabs else len(a)
    if k > MAX_SIZE or (slabs and k % 16):
        raise check.fail(f"the groups of `a` have a total K of {k}, but need a multiple of 16 up to {MAX_SIZE}")
    reason = f"`d` of shape {tuple(d.shape)} and a total K of {k}{' in `ks_cpu`' if sizes_known else ''} need"
    for name, x, rows in (("a", a, m), ("b", b, n)):
        check.shape(f"`{name}`", x.view(-1) if slabs else x, (rows * k,) if slabs else (k, rows), reason)
    if scale_a is None or scale_b is None:
        return
    k_blocks = sum(ceil_div(size, blocks[1]) for size in ks) if sizes_known else scale_a.shape[1 if slabs else 0]
    if k_blocks * BLOCK > MAX_SIZE:
        raise check.fail(f"the scales of `a` have {k_blocks} blocks of K, but at most {MAX_SIZE // BLOCK} fit")
    for name, scales, rows in (("a", scale_a, m), ("b", scale_b, n)):
        check.shape(f"the scales of `{name}`", scales, (rows, k_blocks) if slabs else (k_blocks, rows), reason)
