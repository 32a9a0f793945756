"""Dense FP8 GEMMs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deep_gemm import jit
from deep_gemm.kernels import catalog, dense
from deep_gemm.kernels.dense import bucket
from deep_gemm.ops import arguments
from deep_gemm.ops.arguments import Epilogue, Pair, Recipe
from deep_gemm.ops.checks import OUTPUT_DTYPES, Checker
from deep_gemm.ops.gemm_plan import Gemm, is_unbuilt, plan_gemm, remember, signature
from deep_gemm.ops.library import operator
from deep_gemm.reference import dense as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.plan import Plan

_WARM_UP_ROWS = 16384  # Serving engines call every M up to this at start-up.

_plans = settings.plan_cache()


def _fp8_gemm_in_layout(layout: str) -> Callable[..., None]:
    op, transpose_a, transpose_b = f"fp8_gemm_{layout}", layout[0] == "t", layout[1] == "n"

    def fp8_gemm(
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "mn" if transpose_a else "nk",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
        epilogue: Epilogue = None,
        *,
        bias: Tensor | None = None,
    ) -> None:
        left, right = arguments.unpack(op, "a", a), arguments.unpack(op, "b", b)
        (_fp8_gemm.traced if torch.compiler.is_compiling() else _fp8_gemm.eager)(
            *(arguments.transposed(op, "a", left) if transpose_a else left),
            *(arguments.transposed(op, "b", right) if transpose_b else right),
            arguments.tensor(op, "d", d),
            c if c is None else arguments.tensor(op, "c", c),
            bias if bias is None else arguments.tensor(op, "bias", bias),
            arguments.alpha_of(op, alpha, epilogue),
            arguments.blocks_of(op, recipe, recipe_a, recipe_b),
            op,
        )

    fp8_gemm.__name__ = fp8_gemm.__qualname__ = op
    fp8_gemm.__doc__ = f"""Writes `alpha * a @ b + bias + c` to `d`, which is `[M, N]` in BF16, FP16 or FP32.

    `a` is `{"[K, M]" if transpose_a else "[M, K]"}` and `b` `{"[K, N]" if transpose_b else "[N, K]"}`, each a pair of
    E4M3 data and FP32 scales. `recipe` gives the rows of `a`, rows of `b` and length of K that share a scale:
    `(1, 128, 128)` by default, or `(1, 1, 128)`. `c` may be `d` itself, and `bias` is `[N]`.
    `compiled_dims` and `disable_ue8m0_cast` have no effect.
    """
    return fp8_gemm


fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = map(_fp8_gemm_in_layout, ("nt", "nn", "tn", "tt"))


@operator("fp8_gemm", mutates=("d",))
def _fp8_gemm(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    d: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    blocks: Sequence[int],
    op: str,
) -> None:
    # The hot path. The key holds all that the checks and the plan depend on, and of M only its bucket.
    try:
        (m, k), (scale_rows, k_blocks), (d_rows, n) = a.shape, scale_a.shape, d.shape
    except ValueError:
        _check(Gemm(a, scale_a, b, scale_b, d, c, bias), blocks, op)
        raise
    at_a, at_b, at_d, where = a.data_ptr(), b.data_ptr(), d.data_ptr(), a.device
    at_c = 0 if c is None else c.data_ptr()
    # fmt: off
    key = (
        m and bucket(m), m == scale_rows == d_rows, n, k, k_blocks, b.shape, scale_b.shape, *blocks,
        a.stride(), b.stride(), scale_b.stride(), d.stride(), (at_a | at_b) & 15, at_d & 15,
        a.dtype, scale_a.dtype, b.dtype, scale_b.dtype, d.dtype,
        where, where == scale_a.device == b.device == scale_b.device == d.device,
        None if c is None else (c.shape == (m, n), c.stride(), c.dtype, c.device, at_c == at_d),
        None if bias is None else signature(bias), settings.num_sms, settings.batch_invariant(),
    )
    # fmt: on
    plan = _plans.get(key)
    if plan is None:
        plan = _plan_or_run(Gemm(a, scale_a, b, scale_b, d, c, bias), alpha, blocks, op)
        if plan is None:
            return
        if d.stride(0) >= n:  # A single row passes the checks with a stride at which more rows would overlap.
            remember(_plans, key, plan)
    at_bias = 0 if bias is None else bias.data_ptr()
    stream = device.current_stream(a.get_device())
    plan.launch(
        stream, at_a, scale_a.data_ptr(), at_b, scale_b.data_ptr(), at_d, at_c, at_bias, alpha, m, *scale_a.stride()
    )
    increment_version(d)


def _plan_or_run(gemm: Gemm, alpha: float, blocks: Sequence[int], op: str) -> Plan | None:
    """Returns a plan for these very tensors, or does the work by other means and returns None."""
    _check(gemm, blocks, op)
    on_gpu, block_n = device.runs_kernels(op, gemm.d.device), blocks[2]
    if gemm.d.numel() == 0:
        return None
    if not on_gpu:
        reference.gemm(*gemm[:6], alpha, gemm.bias, block_n)
        return None
    ready = gemm.for_kernels()
    if ready is not gemm:
        _fp8_gemm.eager(*ready, alpha, blocks, op)
        return None

    problem = gemm.problem(bucket(len(gemm.d)), column_scales=block_n == 1)
    tactic = dense.choose(problem)
    if is_unbuilt(tactic) and not problem.column_scales:  # There, K is what varies between calls.
        jit.compile_in_background(lambda: catalog.specs_for_any_m(problem, _WARM_UP_ROWS))
    return plan_gemm(gemm, tactic)


def _check(gemm: Gemm, blocks: Sequence[int], op: str) -> None:
    a, scale_a, b, scale_b, d, c, bias = gemm
    check = Checker(op, a)
    check.fp8("a", a, scale_a, 2)
    check.fp8("b", b, scale_b, 2)
    check.recipe(blocks, (1, 128, 128), (1, 1, 128))
    check.same_k(a, b)
    check.scales("a", a, scale_a, blocks[0], blocks[1])
    check.scales("b", b, scale_b, blocks[2], blocks[3])
    check.output(d, (len(a), len(b)), c)
    if bias is not None:
        check.tensor("`bias`", bias, OUTPUT_DTYPES, 1)
        check.shape("`bias`", bias, (len(b),), "the columns of `d` need")
