"""The kernel that writes a tensor map for each K-group: `loaders/group_maps.cuh`."""

from __future__ import annotations

from deep_gemm.configs.gemm import Gemm, Operand
from deep_gemm.configs.launch import Arg, Launch, Size, Values, under
from deep_gemm.configs.params import GROUP_LAYOUT, GroupLayout, byte_strides
from deep_gemm.jit.layout import INT32, INT64, POINTER, TENSOR_MAP, Struct
from deep_gemm.jit.spec import KernelSpec

GROUP_BYTES = 2 * 128  # A tensor map for each operand.

SPEC = KernelSpec(
    name="write_group_maps",
    headers=("deep_gemm/loaders/group_maps.cuh",),
    template="GroupMaps",
    config=(),
    params=Struct.of(
        a=TENSOR_MAP,
        b=TENSOR_MAP,
        a_data=POINTER,
        b_data=POINTER,
        a_row_bytes=INT64,
        b_row_bytes=INT64,
        maps=POINTER,
        layout=GROUP_LAYOUT,
        m=INT32,
        n=INT32,
    ),
    threads=32,
)


def launch(gemm: Gemm, layout: GroupLayout, maps: Arg, patterns: Values) -> Launch:
    """`patterns` are the maps `a` and `b` of the whole operands."""

    def pitch(x: Operand) -> Size:
        return byte_strides(x.data)[2] if x.format.transposed else 0

    values = {
        **patterns,
        **under("layout", layout._asdict()),
        "a_data": gemm.a.data.address,
        "b_data": gemm.b.data.address,
        "a_row_bytes": pitch(gemm.a),
        "b_row_bytes": pitch(gemm.b),
        "maps": maps,
        "m": gemm.m,
        "n": gemm.n,
    }
    return Launch(SPEC, values, (layout.groups,))
