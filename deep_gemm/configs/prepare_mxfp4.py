"""The kernel that repacks a checkpoint's MXFP4 weights."""

from __future__ import annotations

from deep_gemm.configs.gemm import batches, fixed
from deep_gemm.configs.launch import Launch, Values, View, under
from deep_gemm.configs.params import byte_strides
from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

_ROWS = Struct.of(data=POINTER, row_bytes=INT64, batch_bytes=INT64)
SPEC = KernelSpec(
    name="prepare_mxfp4",
    headers=("deep_gemm/quantize/prepare_mxfp4.cuh",),
    template="quantize::PrepareMxfp4",
    config=(),
    params=Struct.of(
        **dict.fromkeys(("codes", "scales", "units", "row_scales"), _ROWS),
        scale_bytes=INT64,
        **dict.fromkeys(("float_scales", "n", "groups", "unit_rows"), INT32),
    ),
    threads=256,
    shared_bytes=256,
)


def launch(codes: View, scales: View, units: View, row_scales: View) -> Launch:
    """Each is `[batch?, rows, columns]`. Rows of `codes` and `units` are dense, and start at multiples of 16 bytes."""
    unit_rows = fixed(units.shape[-2])
    values = {
        **under("codes", _rows(codes)),
        **under("scales", _rows(scales)),
        **under("units", _rows(units)),
        **under("row_scales", _rows(row_scales)),
        "scale_bytes": byte_strides(scales)[2],
        "float_scales": scales.dtype == "float32",
        "n": scales.shape[-2],
        "groups": scales.shape[-1],
        "unit_rows": unit_rows,
    }
    return Launch(SPEC, values, (batches(units) * unit_rows,))


def _rows(x: View) -> Values:
    batch, row, _ = byte_strides(x)
    return {"data": x.address, "row_bytes": row, "batch_bytes": batch}
