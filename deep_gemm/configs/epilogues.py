"""What becomes of a tile's product: the plug-ins of `epilogues/`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from deep_gemm.configs.arithmetic import align
from deep_gemm.configs.gemm import ActivatedOutput, Activation, Gemm, LinearOutput, Store, batches
from deep_gemm.configs.launch import Arg, TensorMap, Values, count_blocks, under
from deep_gemm.configs.params import (
    MATRIX,
    SCALES,
    WARP_ROWS,
    WGMMA_M,
    bias_values,
    byte_strides,
    cluster_sum_bytes,
    matrix_values,
    scales_values,
)
from deep_gemm.configs.plugin import Plugin
from deep_gemm.jit.layout import FLOAT32, INT32, POINTER, TENSOR_MAP, Enum, Struct

if TYPE_CHECKING:
    from deep_gemm.configs.kernel import GemmConfig
    from deep_gemm.configs.tactic import Tactic

_TERMS = Struct.of(bias=MATRIX, scales=SCALES, alpha=FLOAT32, n=INT32)
_HEAD_GAPS = Struct.of(width=INT32, right=INT32, gap=INT32)
_LINEAR = Struct.of(d=MATRIX, store=Enum(Store), heads=_HEAD_GAPS, terms=_TERMS, c=MATRIX)
ACTIVATION = Struct.of(
    **dict.fromkeys(("gate_limit", "up_limit", "output_limit", "alpha", "cubic", "beta"), FLOAT32), soft_caps=INT32
)


class Epilogue(Plugin):
    name: ClassVar[str]
    gated: ClassVar[bool] = False


def _terms(gemm: Gemm, alpha: float | Arg) -> Values:
    scales = under("scales", scales_values(None if gemm.formats.packed else gemm.b.row_scales))
    return {**under("bias", bias_values(gemm.output.bias)), **scales, "alpha": alpha, "n": gemm.n}


def activation_values(activation: Activation) -> Values:
    constants = activation._replace(beta=activation.beta or -0.0)._asdict()  # -0 changes no bit.
    del constants["gated"]
    return constants


class Linear(Epilogue):
    params = Struct.of(output=_LINEAR)

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        output = gemm.output
        assert isinstance(output, LinearOutput)
        return {
            **under("output.d", matrix_values(output.d)),
            **under("output.c", matrix_values(output.c)),
            **under("output.terms", _terms(gemm, output.alpha)),
            **under("output.heads", output.head_gaps._asdict()),
            "output.store": output.store,
        }


class Direct(Linear):
    name, header, template = "direct", "epilogues/direct.cuh", "DirectEpilogue"


class SplitK(Linear):
    name, header, template = "split_k", "epilogues/split_k.cuh", "SplitKEpilogue"

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return cluster_sum_bytes(config.rows * config.columns)


class Staged32(Linear):
    """Rows pass through shared memory in FP32, and go to any output."""

    name, header, template = "staged32", "epilogues/staged.cuh", "StagedEpilogue"
    params = Struct.of(map=TENSOR_MAP, output=_LINEAR, signal=POINTER, signals_per_batch=INT32, has_map=INT32)
    itemsize: ClassVar[int] = 4
    adds_c: ClassVar[bool] = False

    def arguments(self, config: GemmConfig) -> tuple[int | str, ...]:
        return self.itemsize, self._row_bytes(config) // self.itemsize, str(self.adds_c).lower()

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return 4 * config.warpgroups * WARP_ROWS * self._row_bytes(config)

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        output = gemm.output
        assert isinstance(output, LinearOutput)
        values, d = dict(super().values(gemm, tactic)), output.d
        if output.signal is not None:
            values |= {"signal": output.signal, "signals_per_batch": count_blocks(gemm.m, WGMMA_M)}
        if output.store != Store.BY_THREADS and d.itemsize == self.itemsize:
            row_bytes, (batch, row, _) = self._row_bytes(tactic.config), byte_strides(d)
            swizzle = next((width for width in (128, 64) if row_bytes % width == 0), 0)
            sizes, box = (d.shape[-1], gemm.m, batches(d)), ((swizzle or row_bytes) // d.itemsize, WARP_ROWS, 1)
            values |= {"map": TensorMap(d.dtype, d.address, sizes, (row, batch or row), box, swizzle), "has_map": True}
        return values

    def _row_bytes(self, config: GemmConfig) -> int:
        """A warp stages a whole step at a time, unless that would cost a big tile its fourth stage."""
        if config.step_columns == 256:
            return 256
        tall = config.rows >= (256 if self.itemsize == 2 else 192)
        return self.itemsize * (64 if tall and config.columns == 128 and config.formats.scaled else config.step_columns)


class Staged16(Staged32):
    """Rows pass through shared memory in the output's own 16-bit dtype, and TMA stores them."""

    name, itemsize = "staged16", 2


class Staged16Sum(Staged16):
    """The same, after `c` has come in that way."""

    name, adds_c = "staged16_sum", True


class Ungated(Epilogue):
    """An activation, and a cast to FP8."""

    name, header, template = "activation", "epilogues/activation.cuh", "ActivationEpilogue"
    params = Struct.of(d=MATRIX, scales=SCALES, terms=_TERMS, activation=ACTIVATION)

    def arguments(self, config: GemmConfig) -> tuple[str, ...]:
        return (str(self.gated).lower(),)

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        warps, results = 4 * config.warpgroups, config.columns // (1 + self.gated)
        return warps * WARP_ROWS * (results + 16) + (2 * 144 * warps if config.is_paired else 16)

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        output = gemm.output
        assert isinstance(output, ActivatedOutput)
        return {
            **under("d", matrix_values(output.d)),
            **under("scales", scales_values(output.scales)),
            **under("terms", _terms(gemm, 1.0)),
            **under("activation", activation_values(output.activation)),
        }


class Gated(Ungated):
    name, gated = "gated", True


class SwapAbUngated(Ungated):
    header, template = "epilogues/swap_ab_activation.cuh", "SwapAbCastingEpilogue"

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return 3 * 4 * align(config.rows, 32)


class SwapAbGated(SwapAbUngated):
    name, gated = "gated", True


class Bf16Ungated(SwapAbUngated):
    """An activation in a swap-AB tile that is too narrow for the cast."""

    template = "SwapAbBf16Epilogue"

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return 4 * config.rows * config.columns + 64 * config.warpgroups


class Bf16Gated(Bf16Ungated):
    name, gated = "gated", True


DIRECT, SPLIT_K, STAGED_16, STAGED_32, UNGATED, GATED = Direct(), SplitK(), Staged16(), Staged32(), Ungated(), Gated()
STAGED_16_SUM = Staged16Sum()
# What takes the place of each in the persistent swap-AB kernel.
SWAP_AB = {STAGED_16: DIRECT, STAGED_32: DIRECT, UNGATED: SwapAbUngated(), GATED: SwapAbGated()}


def for_output(output: LinearOutput | ActivatedOutput) -> Epilogue:
    """The standard kernel's, unless K is split."""
    if isinstance(output, ActivatedOutput):
        return GATED if output.activation.gated else UNGATED
    return STAGED_16 if output.d.itemsize == 2 and output.store == Store.TMA_STORE else STAGED_32
