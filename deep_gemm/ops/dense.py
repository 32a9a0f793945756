"""Dense GEMMs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deep_gemm import jit
from deep_gemm.configs import catalog, dense
from deep_gemm.configs.problem import Problem, bucket
from deep_gemm.ops import arguments
from deep_gemm.ops.arguments import Epilogue, Operand, Pair, Recipe
from deep_gemm.ops.checks import OUTPUT_DTYPES, Checker
from deep_gemm.ops.gemm import Gemm, signature
from deep_gemm.ops.gemm_plan import describe, is_unbuilt, plan_gemm, remember
from deep_gemm.ops.library import operator
from deep_gemm.reference import dense as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Plan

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
        alpha, blocks = arguments.alpha_of(op, alpha, epilogue), arguments.blocks_of(op, recipe, recipe_a, recipe_b)
        call(op, arguments.unpack(op, "a", a), arguments.unpack(op, "b", b), d, c, bias, alpha, blocks)

    fp8_gemm.__name__ = fp8_gemm.__qualname__ = op
    fp8_gemm.__doc__ = f"""Writes `alpha * a @ b + bias + c` to `d`, which is `[M, N]` in BF16, FP16 or FP32.

    `a` is `{"[K, M]" if transpose_a else "[M, K]"}` and `b` `{"[K, N]" if transpose_b else "[N, K]"}`, each a pair of
    E4M3 data and FP32 scales. `recipe` gives the rows of `a`, rows of `b` and length of K that share a scale:
    `(1, 128, 128)` by default, `(1, 1, 128)` or `(1, 32, 32)`. `c` may be `d` itself, and `bias` is `[N]`.
    `compiled_dims` and `disable_ue8m0_cast` have no effect.
    """
    return fp8_gemm


fp8_gemm_nt, fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = map(_fp8_gemm_in_layout, ("nt", "nn", "tn", "tt"))


def call(
    op: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    blocks: Sequence[int],
) -> None:
    """The last two letters of `op` give the layout."""
    (_gemm.traced if torch.compiler.is_compiling() else _gemm.eager)(
        *(a if op[-2] == "n" else arguments.transposed(op, "a", a)),
        *(b if op[-1] == "t" else arguments.transposed(op, "b", b)),
        arguments.tensor(op, "d", d),
        c if c is None else arguments.tensor(op, "c", c),
        bias if bias is None else arguments.tensor(op, "bias", bias),
        alpha,
        blocks,
        op,
    )


@operator("gemm", mutates=("d",))
def _gemm(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    blocks: Sequence[int],
    op: str,
) -> None:
    # The hot path. Unlike `gemm_plan.run`, its key holds only the bucket of M, so that a new M costs nothing.
    # Otherwise it holds all that the checks and the plan depend on.
    where, at_a, at_b, at_d = a.device, a.data_ptr(), b.data_ptr(), d.data_ptr()
    at_scale_a = at_scale_b = row_stride = block_stride = 0
    scales = None
    # fmt: off
    try:
        (m, k), (d_rows, n) = a.shape, d.shape
        if scale_a is not None and scale_b is not None:
            (scale_rows, k_blocks), (row_stride, block_stride) = scale_a.shape, scale_a.stride()
            at_scale_a, at_scale_b = scale_a.data_ptr(), scale_b.data_ptr()
            scales = (
                scale_rows == m, k_blocks, scale_b.shape, scale_b.stride(), scale_a.dtype, scale_b.dtype,
                where == scale_a.device == scale_b.device, *blocks,
            )
    except ValueError:  # Some tensor is no matrix.
        _check(Gemm(a, scale_a, b, scale_b, d, c, bias), blocks, op)
        raise
    at_c = 0 if c is None else c.data_ptr()
    key = (
        m and bucket(m), m == d_rows, n, k, b.shape, scales, where, where == b.device == d.device,
        a.stride(), b.stride(), d.stride(), (at_a | at_b) & 15, at_d & 15, a.dtype, b.dtype, d.dtype,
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
    stream, at_bias = device.current_stream(a.get_device()), 0 if bias is None else bias.data_ptr()
    plan.launch(stream, at_a, at_scale_a, at_b, at_scale_b, at_d, at_c, at_bias, alpha, m, row_stride, block_stride)
    increment_version(d)


def _plan_or_run(gemm: Gemm, alpha: float, blocks: Sequence[int], op: str) -> Plan | None:
    """Returns a plan for these very tensors, or does the work by other means and returns None."""
    _check(gemm, blocks, op)
    on_gpu = device.runs_kernels(op, gemm.d.device)
    if gemm.d.numel() == 0:
        return None
    if not on_gpu:
        reference.gemm(*gemm[:6], alpha, gemm.bias, *blocks[2:])
        return None
    ready = gemm.for_kernels()
    if ready is not gemm:
        _gemm.eager(*ready, alpha, blocks, op)
        return None

    described = describe(gemm, blocks)
    problem = Problem.of(described, bucket(len(gemm.d)), gemm.limits())
    tactic = dense.choose(problem)
    weight_gradient = problem.formats.scale_for_each_column or problem.formats.a.transposed  # There M never changes.
    if is_unbuilt(tactic) and not weight_gradient:
        jit.compile_in_background(lambda: catalog.specs_for_any_m(problem, _WARM_UP_ROWS))
    return plan_gemm(gemm, described, tactic)


def _check(gemm: Gemm, blocks: Sequence[int], op: str) -> None:
    check = Checker(op, gemm.a)
    check.operands(gemm, blocks, 2, 2)
    check.output(gemm.d, (len(gemm.a), len(gemm.b)), gemm.c)
    if gemm.bias is not None:
        check.tensor("`bias`", gemm.bias, OUTPUT_DTYPES, 1)
        check.shape("`bias`", gemm.bias, (len(gemm.b),), "the columns of `d` need")
