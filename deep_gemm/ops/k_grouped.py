"""Weight gradients of experts: groups along K, each with its own output matrix."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deep_gemm.kernels import grouped
from deep_gemm.kernels.arithmetic import ceil_div
from deep_gemm.kernels.params import BLOCK, LayoutKind
from deep_gemm.ops import arguments, gemm_plan, repack
from deep_gemm.ops.arguments import Epilogue, Pair, Recipe
from deep_gemm.ops.checks import MAX_SIZE, OUTPUT_DTYPES, Checker
from deep_gemm.ops.gemm_plan import EXTRA, Gemm, layout_values, operand_map, plan_gemm, remember
from deep_gemm.ops.library import operator
from deep_gemm.reference import k_grouped as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.plan import Plan, make_plan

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
    _call(op, a, b, d, ks_cpu, grouped_layout, c, recipe, use_psum_layout, epilogue, slabs=True)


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
    _call(op, a, b, d, ks_cpu, grouped_layout, c, recipe, use_psum_layout, epilogue, slabs=False)


def _call(
    op: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    ks: Sequence[int] | None,
    layout: Tensor,
    c: Tensor | None,
    recipe: Recipe,
    prefix_sums: bool,
    epilogue: Epilogue,
    slabs: bool,
) -> None:
    (_k_grouped_gemm.traced if torch.compiler.is_compiling() else _k_grouped_gemm.eager)(
        *arguments.unpack(op, "a", a),
        *arguments.unpack(op, "b", b),
        arguments.tensor(op, "d", d),
        arguments.optional_tensor(op, "c", c),
        arguments.tensor(op, "grouped_layout", layout),
        arguments.integers(op, "ks_cpu", ks) if ks is not None else [],
        arguments.alpha_of(op, None, epilogue),
        arguments.blocks_of(op, recipe or (1, 1, 128), None, None),
        slabs,
        bool(prefix_sums),
        op,
    )


@operator("k_grouped_fp8_gemm", mutates=("d",))
def _k_grouped_gemm(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    d: Tensor,
    c: Tensor | None,
    layout: Tensor,
    ks: Sequence[int],
    alpha: float,
    blocks: Sequence[int],
    slabs: bool,
    prefix_sums: bool,
    op: str,
) -> None:
    _check(Gemm(a, scale_a, b, scale_b, d, c), layout, ks, blocks, slabs, prefix_sums, op)
    on_gpu, block_k, alignment = device.runs_kernels(op, d.device), blocks[1], settings.alignment
    if d.numel() == 0:
        return
    if not on_gpu:
        if slabs:
            return reference.nt(a, scale_a, b, scale_b * alpha, d, c, layout)
        return reference.tn(a, scale_a, b, scale_b * alpha, d, c, layout, block_k, alignment, prefix_sums)

    groups, m, n = d.shape
    k = a.numel() // m
    if slabs:  # These views give the slabs' tensor maps their pattern.
        a, b = (x.clone() if x.data_ptr() % 16 else x for x in (a, b))
        gemm = Gemm(a.view(m, k), scale_a, b.view(n, k), scale_b, d, c)
    else:
        a, b = (repack.k_major_groups(x, layout, block_k, alignment, prefix_sums, len(scale_a)) for x in (a, b))
        gemm = Gemm(a, scale_a.T, b, scale_b.T, d, c)
    k_blocks = gemm.scale_a.shape[1] if k else 0
    gemm = gemm.for_kernels()

    kind = LayoutKind.ENDS if prefix_sums else LayoutKind.SIZES
    key = gemm.signature(), slabs, kind, k, k_blocks, block_k, alignment
    if (plans := _plans.get(key)) is None:
        remember(_plans, key, plans := _plan(gemm, kind, k, k_blocks, block_k, slabs))
    maps = torch.empty(groups, 2, 128, dtype=torch.uint8, device=d.device) if slabs else None
    for plan in plans:
        gemm.launch(plan, alpha, layout.data_ptr(), 0 if maps is None else maps.data_ptr())
    increment_version(d)


def _plan(gemm: Gemm, kind: LayoutKind, k: int, k_blocks: int, block_k: int, slabs: bool) -> list[Plan]:
    groups, m, n = gemm.d.shape
    tactic = grouped.choose_k_grouped(gemm.problem(m, column_scales=True), groups)
    layout = kind, groups, k, settings.alignment
    scheduler = {
        **layout_values("scheduler.layout", *layout),
        "scheduler.maps": EXTRA,
        "scheduler.block_k": block_k,
        "operands.k_blocks": k_blocks,
    }
    multiply = plan_gemm(gemm, tactic, scheduler)
    if not slabs:
        return [multiply]
    values: gemm_plan.Values = {
        "a": operand_map(gemm.a, gemm_plan.A, m, tactic.box_rows),
        "b": operand_map(gemm.b, gemm_plan.B, n, tactic.config.columns // tactic.along_m),
        "a_data": gemm_plan.A,
        "b_data": gemm_plan.B,
        "maps": EXTRA,
        "m": m,
        "n": n,
        **layout_values("layout", *layout),
    }
    return [make_plan(grouped.SLAB_MAPS, gemm.d.get_device(), values, grid=(groups,)), multiply]


def _check(
    gemm: Gemm, layout: Tensor, ks: Sequence[int], blocks: Sequence[int], slabs: bool, prefix_sums: bool, op: str
) -> None:
    a, scale_a, b, scale_b, d, c, _ = gemm
    check = Checker(op, a)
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
        check.fp8(name, x, scales, None if slabs else 2, scale_dims=2)
        if not x.is_contiguous():
            raise check.fail(f"`{name}` has strides {x.stride()}, but must be contiguous")
    if m == 0 or n == 0:
        return
    k = sum(ks) if ks and not prefix_sums else a.numel() // m if slabs else len(a)
    if k > MAX_SIZE or (slabs and k % 16):
        raise check.fail(f"the groups of `a` have a total K of {k}, but need a multiple of 16 up to {MAX_SIZE}")
    k_blocks = scale_a.shape[1 if slabs else 0]
    if ks and not prefix_sums:
        k_blocks = sum(ceil_div(size, blocks[1]) for size in ks)
    if k_blocks * BLOCK > MAX_SIZE:
        raise check.fail(f"the scales of `a` have {k_blocks} blocks of K, but at most {MAX_SIZE // BLOCK} fit")
    for name, x, scales, rows in (("a", a, scale_a, m), ("b", b, scale_b, n)):
        reason = f"`d` of shape {tuple(d.shape)} and a total K of {k} need"
        check.shape(f"`{name}`", x.view(-1) if slabs else x, (rows * k,) if slabs else (k, rows), reason)
        check.shape(f"the scales of `{name}`", scales, (rows, k_blocks) if slabs else (k_blocks, rows), reason)
