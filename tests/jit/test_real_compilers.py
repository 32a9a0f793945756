"""nvcc and NVRTC themselves, on a tiny kernel."""

import os
import shutil

import pytest

from deep_gemm.jit import places, toolchain
from tests.jit.machine import warnings_in


def needs(kind):
    search = toolchain.search(kind)
    if search.found is None:
        pytest.skip("; ".join(search.rejected))
    return search.found


@pytest.fixture(params=["nvcc", "nvrtc"])
def compiler(request, machine):
    machine.use_real_compilers()
    machine.environment["DG_JIT_USE_NVRTC"] = int(request.param == "nvrtc")
    return needs(request.param)


def test_paths_with_spaces_and_quotes(machine, compiler):
    odd = machine.root / """it's an "odd" $place, é"""
    headers = machine.install_package(odd / "site")
    shutil.copy(os.path.join(os.path.dirname(__file__), "fill.cuh"), headers)
    machine.cache = odd / "cache"
    program = "assert jit.load(spec(7, headers=('deep_gemm/fill.cuh',))).startswith(b'\\x7fELF')"
    machine.run(program, DG_JIT_CACHE_DIR=machine.cache, TMPDIR=odd, DG_JIT_CPP_STANDARD=17)
    assert [path.parent.name for path in machine.entries()] == [f"{compiler.kind}-{toolchain.dotted(compiler.version)}"]


def test_listings_and_the_report_of_ptxas(machine, compiler):
    output = machine.run("jit.load(spec(7))", DG_JIT_DUMP_ASM=1, DG_JIT_PTXAS_VERBOSE=1, DG_JIT_PTXAS_CHECK=1).stdout
    assert "'fill_7' for 'sm_90a'" in output and "0 bytes spill stores" in output
    (entry,) = machine.entries()
    assert ".entry fill_7" in entry.with_suffix(".ptx").read_text()
    assert "kValue = 7" in entry.with_suffix(".cu").read_text()
    if places.find_tool("nvdisasm"):
        assert "STG" in entry.with_suffix(".sass").read_text()
    machine.wait_until_no_compile_is_left()


def test_a_wrong_field_offset_does_not_compile(machine, compiler):
    message = machine.error("jit.compile_spec(spec(7, out=layout.Struct.of(values=layout.POINTER, step=layout.INT32)))")
    assert message.count("static assertion failed") == 2


def test_a_wrong_field_type_or_a_stale_enum_value_does_not_compile(machine, compiler):
    message = machine.error("""
        jit.compile_spec(spec(
            7,
            count=layout.FLOAT32,
            out=layout.Struct.of(step=layout.INT32, values=layout.INT64),
            order=layout.Enum(enum.IntEnum("Order", {"FORWARD": 0, "BACK_TO_FRONT": 2})),
            scale=layout.INT32,
            total=layout.POINTER,
        ))
    """)
    assert message.count("static assertion failed") == 5


def test_an_int32_does_not_pass_for_the_first_half_of_an_int64(machine, compiler):
    message = machine.error("jit.compile_spec(spec(7, total=layout.INT32))")
    assert "is_int32<decltype(Kernel::Params::total)>" in message


def test_nvrtc_stands_in_for_nvcc_and_parses_the_headers_once(machine):
    if needs("nvrtc").version < (12, 8):
        pytest.skip("precompiled headers need NVRTC 12.8")
    machine.use_real_compilers()
    result = machine.run("""
        hide_nvcc()
        first, second = (jit.compile_spec(spec(value)) for value in (1, 2))
        assert "creating precompiled header" in first.log and "using precompiled header" in second.log
        assert b"fill_2" in second.cubin and b"fill_1" not in second.cubin

        (header,) = (STATE / "temp").rglob("*.pch")
        header.write_bytes(header.read_bytes()[:100000])
        assert b"fill_3" in jit.compile_spec(spec(3)).cubin
        assert b"fill_4" in jit.compile_spec(spec(4)).cubin
    """)
    assert [warning for warning in warnings_in(result) if "slower kernels" not in warning] == []
    assert not any((machine.root / "home").iterdir())


def test_an_entry_of_any_toolchain_is_taken_before_nvrtc_stands_in_for_nvcc(machine):
    needs("nvrtc")
    machine.run("load(1)", FAKE_NVCC_VERSION="12.3.1")
    machine.use_real_compilers()
    machine.run("hide_nvcc(); load(1)", DG_JIT_USE_NVRTC=0)
    assert len(machine.entries()) == 1
