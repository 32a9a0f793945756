"""The real launcher, against a stub driver that enforces CUDA's documented rules."""

import re
import shutil
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from deep_gemm import _C, jit
from deep_gemm.configs.launch import Arg, Launch, Scratch, TensorMap
from deep_gemm.errors import InputError
from deep_gemm.jit.layout import FLOAT32, INT32, INT64, POINTER, TENSOR_MAP, Struct
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.runtime import memory
from deep_gemm.runtime.plan import make_plan
from tests.stub_driver import STREAM, fake_hopper, has_real_driver

PARAMS = Struct.of(flag=INT32, tile=TENSOR_MAP, out=Struct.of(data=POINTER, pitch=INT64), rows=INT32, alpha=FLOAT32)
SPEC = KernelSpec("toy", (), "Toy", (), PARAMS, threads=384, shared_bytes=1024)
ADDRESS = 0x7F00_0000_1000
TILE = TensorMap("uint8", ADDRESS, (512, 100), (512,), (128, 64), swizzle=128, l2_promotion=256)
MAX_SHARED_BYTES = 227 * 1024


@pytest.fixture
def driver():
    with fake_hopper() as driver:
        yield driver


def plan_for(values=None, *, device=0, grid=(4,), pdl=True, **options):
    return make_plan([Launch(SPEC, values or {}, grid, **options)], device, pdl)


def run_python(script):
    """Runs `script` in a process that has not yet met any driver."""
    if has_real_driver():
        pytest.skip("needs a machine with no NVIDIA driver")
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


class TestParameters:
    def test_constants_arrive_and_the_rest_is_zero(self, driver):
        plan_for({"out.pitch": -(2**40), "alpha": 0.5, "tile": TILE}).launch(STREAM)
        (launch,) = driver.launches
        assert launch.values == {"flag": 0, "tile": TILE, "out.data": 0, "out.pitch": -(2**40), "rows": 0, "alpha": 0.5}

    def test_each_launch_brings_its_own_arguments(self, driver):
        plan = plan_for({"out.data": Arg("x"), "rows": Arg("y"), "alpha": Arg("z"), "flag": Arg("w")})
        plan.launch(1, x=ADDRESS, y=2**31 - 1, z=-1.0, w=True)
        plan.launch(2, spare="spare", w=False, z=3, y=-1, x=0)
        got = [(it.stream, it["out.data"], it["rows"], it["alpha"], it["flag"]) for it in driver.launches]
        assert got == [(1, ADDRESS, 2**31 - 1, -1.0, 1), (2, 0, -1, 3.0, 0)]

    @pytest.mark.parametrize(("value", "expected"), [(0, 0), (1, 16), (4, 16), (5, 32), (-5, -16), (2**40, 2**42)])
    def test_an_argument_is_divided_upward_then_multiplied(self, driver, value, expected):
        plan_for({"out.pitch": Arg("x", times=16, per=4)}).launch(STREAM, x=value)
        assert driver.launches[0]["out.pitch"] == expected

    @pytest.mark.parametrize(
        ("values", "argument", "error", "message"),
        [
            ({"rows": Arg("x")}, 2**31, InputError, "toy: `rows` is 2147483648, but must be from -2147483648 to"),
            ({"rows": Arg("x")}, -(2**31) - 1, InputError, "`rows` is -2147483649"),
            ({"rows": Arg("x", times=4)}, 2**29, InputError, "`rows` is 2147483648"),
            ({"out.pitch": Arg("x")}, 2**63, InputError, "`out.pitch` does not fit in 64 bits"),
            ({"out.pitch": Arg("x", times=4)}, 2**62, InputError, "`out.pitch` does not fit in 64 bits"),
            ({"out.data": Arg("x", multiple_of=16)}, 0x1008, InputError, "0x1008, but must be a multiple of 16"),
            ({"rows": Arg("x")}, 1.5, TypeError, "`rows` must be an integer, not float"),
            ({"alpha": Arg("x")}, None, TypeError, "`alpha` must be a float, not NoneType"),
            ({"rows": Arg("y")}, 7, TypeError, "the argument `y` is missing"),
        ],
    )
    def test_a_bad_argument_launches_nothing(self, driver, values, argument, error, message):
        plan = plan_for(values)
        with pytest.raises(error, match=message):
            plan.launch(STREAM, x=argument)
        assert driver.launches == []
        plan.launch(STREAM, x=16, y=16)
        assert len(driver.launches) == 1

    @pytest.mark.parametrize("arguments", [(), (None,), (1.0,), (1, 2)])
    def test_the_stream_is_an_integer(self, driver, arguments):
        with pytest.raises(TypeError):
            plan_for().launch(*arguments)

    @pytest.mark.parametrize(
        ("values", "error", "message"),
        [
            ({"out": 1}, ValueError, "toy has no parameter `out`; it has flag, tile, out.data"),
            ({"rows": TILE}, TypeError, "`rows` is of kind int32"),
            ({"tile": Arg("x")}, TypeError, "`tile` is of kind tensor_map"),
            ({"rows": 2**31}, InputError, "`rows` is 2147483648, which does not fit in int32"),
            ({"rows": Arg("x", per=0)}, TypeError, r"\(0, 1, 0, 1\)"),
            ({"alpha": Arg("x", times=2)}, ValueError, "`alpha` is a float"),
            ({"tile": TILE._replace(dtype="int4")}, ValueError, "unknown dtype int4"),
            ({"tile": TILE._replace(swizzle=16)}, ValueError, "unknown swizzle 16"),
            ({"tile": TILE._replace(strides=())}, ValueError, "2 sizes, 0 strides and 2 box sizes"),
            ({"tile": TensorMap("uint8", 0, (1,) * 6, (16,) * 5, (16,) * 6)}, ValueError, "r from 1 to 5"),
        ],
    )
    def test_a_bad_plan_is_refused(self, driver, values, error, message):
        with pytest.raises(error, match=message):
            plan_for(values)


class TestTensorMaps:
    DYNAMIC = TILE._replace(address=Arg("x"), sizes=(512, Arg("y")), strides=(Arg("z"),))

    @pytest.mark.parametrize(
        "tile",
        [
            TensorMap("float32", ADDRESS, (7,), (), (8,), swizzle=32, l2_promotion=64),
            TensorMap("float16", ADDRESS, (2**32, 3), (2**33,), (32, 256), swizzle=64, l2_promotion=128),
            TensorMap("bfloat16", ADDRESS, (64, 2, 3, 4, 5), (128, 256, 768, 3072), (64, 1, 2, 3, 4)),
        ],
    )
    def test_every_option_reaches_the_driver(self, driver, tile):
        plan_for({"tile": tile}).launch(STREAM)
        assert driver.launches[0]["tile"] == tile

    def test_a_map_is_encoded_again_only_when_it_changes(self, driver):
        plan = plan_for({"tile": self.DYNAMIC})
        first = (ADDRESS, 9, 512)
        calls = [first, first, (ADDRESS + 16, 9, 512), (ADDRESS + 16, 8, 512), (ADDRESS + 16, 8, 528), first]
        for arguments in calls:
            plan.launch(STREAM, **dict(zip("xyz", arguments, strict=True)))
        tiles = [launch["tile"] for launch in driver.launches]
        assert [(tile.address, tile.sizes[1], tile.strides[0]) for tile in tiles] == calls
        assert driver.encodings == len(calls) - 1

    @pytest.mark.parametrize(
        ("arguments", "error", "message"),
        [
            ((ADDRESS + 8, 9, 512), InputError, "`tile` starts at address 0x7f0000001008, but must .* of 16 bytes"),
            ((ADDRESS, 9, 520), InputError, "`tile` has a stride of 520 bytes"),
            ((ADDRESS, 0, 512), RuntimeError, r"`tile` .* sizes \(512, 0\), .*CUDA_ERROR_INVALID_VALUE"),
            ((ADDRESS, 9, 2**40), RuntimeError, r"strides \(1099511627776\)"),
        ],
    )
    def test_a_bad_view_fails_every_time_and_spoils_nothing(self, driver, arguments, error, message):
        plan = plan_for({"tile": self.DYNAMIC})
        plan.launch(STREAM, x=ADDRESS, y=100, z=512)
        for _ in range(2):
            with pytest.raises(error, match=message):
                plan.launch(STREAM, **dict(zip("xyz", arguments, strict=True)))
        plan.launch(STREAM, x=ADDRESS, y=100, z=512)
        assert [launch["tile"] for launch in driver.launches] == [TILE, TILE]

    @pytest.mark.parametrize(("box", "rule"), [((256, 8), "swizzle"), ((8, 8), "% 16"), ((128, 257), "<= 256")])
    def test_the_drivers_refusal_shows_the_box(self, driver, box, rule):
        with pytest.raises(RuntimeError, match=re.escape(f"box {box}")):
            plan_for({"tile": TILE._replace(box=box)}).launch(STREAM)
        assert rule in driver.refusals[0]


class TestLaunchShape:
    def test_defaults_come_from_the_spec(self, driver):
        plan_for(grid=(Arg("x", times=2, per=128), 3)).launch(STREAM, x=129)
        (it,) = driver.launches
        assert (it.name, it.stream, it.grid, it.threads, it.shared_bytes) == ("toy", STREAM, (4, 3, 1), 384, 1024)

    @pytest.mark.parametrize("cluster", [1, 2, 8])
    @pytest.mark.parametrize("pdl", [False, True])
    def test_only_needed_attributes_are_passed(self, driver, cluster, pdl):
        plan_for(grid=(8,), cluster=cluster, pdl=pdl).launch(STREAM)
        (launch,) = driver.launches
        assert (launch.cluster, launch.pdl, launch.attribute_count) == (cluster, pdl, (cluster > 1) + pdl)

    @pytest.mark.parametrize("grid", [(Arg("x"),), (1, Arg("x")), (1, 1, Arg("x"))])
    def test_an_empty_grid_does_nothing_even_with_an_empty_tensor(self, driver, grid):
        plan_for({"tile": TILE._replace(address=0, sizes=(512, Arg("x")))}, grid=grid).launch(STREAM, x=0)
        assert driver.launches == driver.refusals == []

    @pytest.mark.parametrize("grid", [(-1,), (2**31,), (2**32 + 1,), (1, 65536), (1, 1, 65536)])
    def test_a_grid_out_of_range_is_refused(self, driver, grid):
        with pytest.raises(InputError, match=f"`grid.{'xyz'[len(grid) - 1]}` is {grid[-1]}"):
            plan_for(grid=grid).launch(STREAM)

    def test_a_refused_launch_is_described(self, driver):
        with pytest.raises(RuntimeError, match=r"toy with grid \(3, 1, 1\), clusters of 2.*INVALID_CLUSTER_SIZE"):
            plan_for(grid=(3,), cluster=2).launch(STREAM)


class TestSequences:
    def test_launches_share_their_arguments_and_keep_their_order(self, driver):
        launches = [Launch(SPEC, {"rows": Arg("rows", times=factor)}, (Arg("ctas"),)) for factor in (1, 2, 3)]
        make_plan(launches, 0, True).launch(STREAM, **{"".join(["ro", "ws"]): 5, "ctas": 2})  # Not interned.
        assert [(it["rows"], it.grid[0]) for it in driver.launches] == [(5, 2), (10, 2), (15, 2)]

    def test_nothing_is_launched_if_the_last_launch_lacks_an_argument(self, driver):
        plan = make_plan([Launch(SPEC, {}, (1,)), Launch(SPEC, {"rows": Arg("rows")}, (1,))], 0, True)
        with pytest.raises(TypeError, match="`rows` is missing"):
            plan.launch(STREAM)
        assert driver.launches == []

    @pytest.mark.parametrize("rows", [0, 1, 1000])
    def test_scratch_buffers_lie_apart_in_one_allocation(self, driver, monkeypatch, rows):
        allocations, empty = [], memory.scratch
        monkeypatch.setattr(memory, "scratch", lambda *a: allocations.append(empty(*a)) or allocations[-1])
        scratch = {"first": 5, "second": Arg("rows", times=3), "third": 300}
        launches = [Launch(SPEC, {"out.data": Arg(name)}, (1,)) for name in scratch]
        make_plan([*map(Scratch._make, scratch.items()), *launches], -1, True).launch(STREAM, rows=rows)
        (buffer,) = allocations
        first, second, third = (launch["out.data"] for launch in driver.launches)
        assert first % 256 == second % 256 == third % 256 == 0
        assert buffer.data_ptr() <= first <= second - 5
        assert second + 3 * rows <= third <= buffer.data_ptr() + len(buffer) - 300


class TestLoading:
    def test_plans_of_one_kernel_share_it_at_any_size_on_any_device(self, driver):
        cases = [(0, MAX_SHARED_BYTES), (0, 60_000), (1, 60_000), (1, MAX_SHARED_BYTES)]
        for plan in [plan_for(device=device, shared_bytes=size) for device, size in cases]:
            plan.launch(STREAM)
        assert [(launch.device, launch.shared_bytes) for launch in driver.launches] == cases
        assert driver.loads == ["toy"]

    def test_static_shared_memory_counts_against_the_limit(self, driver, monkeypatch):
        monkeypatch.setattr(jit, "load", lambda spec: driver.image(spec, static_shared_bytes=100))
        plan_for(shared_bytes=MAX_SHARED_BYTES - 100).launch(STREAM)
        with pytest.raises(RuntimeError, match=f"toy asks for {MAX_SHARED_BYTES - 99} bytes"):
            plan_for(shared_bytes=MAX_SHARED_BYTES - 99)

    def test_only_a_large_kernel_gives_up_the_l1_cache(self, driver):
        for spec in (SPEC, replace(SPEC, shared_bytes=100_000)):
            make_plan([Launch(spec, {}, (1,))], 0, True).launch(STREAM)
        assert [launch.carveout for launch in driver.launches] == [-1, 100]

    @pytest.mark.parametrize(
        ("image", "message"),
        [(b"junk", "could not load toy: CUDA_ERROR_INVALID_IMAGE"), (b"stub other 4 0 0", "entry point toy: .*FOUND")],
    )
    def test_a_bad_image_is_an_error(self, driver, monkeypatch, image, message):
        monkeypatch.setattr(jit, "load", lambda spec: image)
        with pytest.raises(RuntimeError, match=message):
            plan_for()

    def test_a_missing_device_is_an_error(self, driver):
        with pytest.raises(RuntimeError, match="could not find CUDA device 2: CUDA_ERROR_INVALID_DEVICE"):
            plan_for(device=2)

    def test_the_first_call_may_be_inside_a_capture(self, driver):
        with driver.capturing():
            plan_for({"tile": TILE}).launch(STREAM)
        assert (driver.loads, len(driver.launches)) == (["toy"], 1)


class TestContexts:
    @pytest.mark.parametrize("device", [0, 1])
    @pytest.mark.parametrize("current", [None, 0, 1])
    def test_the_plans_device_is_used_and_the_callers_restored(self, driver, device, current):
        driver.context = current
        plan = plan_for({"tile": TILE._replace(address=Arg("x"))}, device=device)
        plan.launch(STREAM, x=ADDRESS)
        with pytest.raises(InputError):
            plan.launch(STREAM, x=ADDRESS + 1)
        assert (driver.launches[0].context, driver.context) == (device, current)

    @pytest.mark.parametrize("planned_in", [0, 2])
    def test_another_context_on_the_same_device_is_kept(self, driver, planned_in):
        driver.context = planned_in
        plan = plan_for()
        for context in (2, 0):
            driver.context = context
            plan.launch(STREAM)
        assert [launch.context for launch in driver.launches] == [2, 0]

    def test_new_threads_race_to_load_and_then_share_a_plan(self, driver):
        threads, repeats = 8, 200
        values = {"tile": TILE._replace(address=Arg("x")), "out.data": Arg("x")}
        start = threading.Barrier(threads, timeout=60)
        shared = {}

        def work(stream):
            start.wait()
            plan = shared.setdefault(stream % 2, plan_for(values, device=stream % 2))
            for _ in range(repeats):
                plan.launch(stream, x=ADDRESS + 16 * stream)
            return driver.context

        with ThreadPoolExecutor(threads) as pool:
            assert list(pool.map(work, range(threads))) == [None] * threads
        launches = driver.launches
        assert (driver.loads, len(launches)) == (["toy"], threads * repeats)
        for launch in launches:
            assert launch.device == launch.stream % 2
            assert launch["tile"].address == launch["out.data"] == ADDRESS + 16 * launch.stream


class TestProcess:
    def test_no_torch_or_cuda_library_is_linked(self):
        if shutil.which("readelf") is None:
            pytest.skip("needs readelf")
        dynamic = subprocess.run(["readelf", "-d", _C.__file__], capture_output=True, text=True, check=True).stdout
        needed = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
        assert any(name.startswith("libc.") for name in needed)
        assert [name for name in needed if re.search("torch|c10|cuda|nvrtc", name)] == []

    def test_a_missing_driver_is_reported_and_a_child_forked_after_the_setters_can_launch(self):
        run_python("""
            import multiprocessing
            import pytest
            from deep_gemm import _C
            from deep_gemm.runtime import settings
            from tests.stub_driver import fake_hopper
            from tests.test_launcher import plan_for

            with pytest.raises(RuntimeError, match="could not open the NVIDIA driver: libcuda.so.1"):
                _C.Launch(_C.Kernel(b"", "toy"), 0, _C.Parameters(b""), (1, 1, 1), 32, 0, 1, False)

            def child():
                plan_for(pdl=settings.get_pdl()).launch(7)
                assert [(launch.stream, launch.pdl) for launch in driver.launches] == [(7, False)]

            with fake_hopper() as driver:
                settings.set_pdl(False)
                settings.set_num_sms(129)
                settings.set_compile_mode(0)
                assert not driver.is_initialised
                process = multiprocessing.get_context("fork").Process(target=child)
                process.start()
                process.join()
                assert process.exitcode == 0
        """)
