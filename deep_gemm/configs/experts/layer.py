"""An expert layer as a plan knows it."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.configs.arithmetic import align
from deep_gemm.configs.gemm import Activation, Choices, Operand, fixed
from deep_gemm.configs.launch import Arg, Scratch, View

OWN_PLANS = 4  # Up to here every token adds so much work that each count has its own plan.


class Layer(NamedTuple):
    """`x` and `out` are `[tokens, hidden]`, with rows at multiples of 16 bytes. The token count comes at launch."""

    x: View
    out: View
    gate_up: Operand
    down: Operand
    choices: Choices
    activation: Activation
    bias_gate_up: View | None
    bias_down: View | None
    weights_on_input: bool
    max_tokens: int
    total_experts: int  # That the router chooses from.

    @property
    def hidden(self) -> int:
        return fixed(self.down.data.shape[1])

    @property
    def inner(self) -> int:
        return fixed(self.down.data.shape[2])

    @property
    def top_k(self) -> int:
        return fixed(self.choices.ids.shape[1])

    @property
    def max_pairs(self) -> int:
        return self.max_tokens * self.top_k

    @property
    def expected_rows(self) -> float:
        """Of one expert."""
        return self.max_pairs / self.total_experts

    @property
    def expected_pairs_per_token(self) -> float:
        """On this GPU."""
        return self.top_k * self.choices.experts / self.total_experts

    @property
    def expected_experts(self) -> int:
        """That get any rows."""
        idle: float = max(1 - self.top_k / self.total_experts, 0) ** self.max_tokens
        return max(round(self.choices.experts * (1 - idle)), 1)


class Buffers(list[Scratch]):
    """What a layer's launches pass their results through."""

    def new(self, name: str, dtype: str, *shape: int, column_major: bool = False) -> View:
        """A dense buffer. Columns of a column-major one are padded to 16 bytes."""
        strides = [1]
        for size in reversed(shape):
            strides.insert(0, size * strides[0])
        if column_major:
            pitch = align(shape[0], 4)
            strides = [pitch * shape[1], 1, pitch]
        view = View(Arg(name), dtype, shape, tuple(strides[1:]))
        self.append(Scratch(name, strides[0] * view.itemsize))
        return view
