"""Every tensor that PyTorch can hand us works or is refused, also once a plan is warm."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import _functional_collectives as collectives
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import deep_gemm
from deep_gemm.errors import InputError
from deep_gemm.nn import Fp8Linear
from tests.support.operations import EXAMPLES, every_example, every_machine, machine


class Subclass(torch.Tensor):
    pass


WRAPPERS = {
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "subclass": lambda x: x.as_subclass(Subclass),
    "pending_collective": collectives.AsyncCollectiveTensor,
}


@pytest.fixture
def one_rank(where, monkeypatch):
    """A process group of this process alone."""
    if where == "cuda":
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    else:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@every_machine
@every_example
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_around_any_tensor_changes_nothing(where, name, kind):
    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        for argument, x in example.tensors.items():
            wrapped = {argument: WRAPPERS[kind](x.clone() if argument in example.written else x)}
            it.assert_alike(partial(example, **wrapped), example)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("where", ["cuda"])
def test_the_result_of_a_real_collective(where, one_rank):
    def reduced(x):
        return collectives.all_reduce(x, "sum", one_rank)

    with machine(where) as it:
        for name, argument in ("dense", "addend"), ("dense", "bias"), ("cast", "x"), ("moe", "x"):
            example = EXAMPLES[name](it.device)
            changes = {argument: reduced(example.tensors[argument])}
            it.assert_alike(partial(example, **changes), example)
        layer, x = Fp8Linear(128, 128, device="cuda"), torch.randn(4, 128, device="cuda")
        it.assert_alike(lambda: [layer(reduced(x)).detach()], lambda: [layer(x).detach()])


@every_machine
@pytest.mark.heavy
def test_a_dtensor_is_refused(where, one_rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate

    with machine(where) as it:
        mesh = DeviceMesh.from_group(one_rank, it.device)
        for name in ("dense", "cast", "moe"):
            example = EXAMPLES[name](it.device)
            example()
            x = DTensor.from_local(example.tensors[example.factor], mesh, [Replicate()], run_check=False)
            with pytest.raises(RuntimeError, match="deepgemm_hopper.*(DTensor|sharding strategy)"):
                example(**{example.factor: x})


@every_machine
@every_example
@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_tensors_with_no_data_give_results_of_the_right_shape(where, name, kind):
    with machine(where) as it:
        example, mode = EXAMPLES[name](it.device), FakeTensorMode()
        expected = example()
        hollow = {k: mode.from_tensor(x) if kind == "fake" else x.to("meta") for k, x in example.tensors.items()}
        if it.driver:
            it.driver.clear()
        results = example(**hollow)
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
        assert {type(x) for x in results} == {type(hollow[example.factor])}
        assert not it.driver or not it.driver.launches


@every_machine
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "cast"])
def test_one_meta_tensor_among_real_ones_is_refused(where, name):
    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        example()
        with pytest.raises(InputError, match="on meta"):
            example(**{example.factor: example.tensors[example.factor].to("meta")})


@every_machine
@every_example
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_replays_the_call(where, name, tracer):
    with machine(where) as it:
        example = EXAMPLES[name](it.device)

        def function(*tensors):
            return tuple(example(**dict(zip(example.tensors, tensors, strict=True))))

        def fresh():
            return [x.clone() for x in example.tensors.values()]

        example()
        other = [x * 2 if key == example.factor else x.clone() for key, x in example.tensors.items()]
        traced = (
            make_fx(function)(*other) if tracer == "make_fx" else torch.jit.trace(function, other, check_trace=False)
        )
        it.assert_alike(lambda: traced(*fresh()), lambda: function(*fresh()))


@every_machine
def test_a_layer_traced_by_make_fx_replays_eager_bits(where):
    with machine(where) as it, torch.no_grad():
        layer, x = Fp8Linear(128, 256, device=it.device), torch.randn(4, 128, device=it.device)
        traced = make_fx(layer)(torch.zeros_like(x))
        it.assert_alike(lambda: [traced(x)], lambda: [layer(x)])


@every_machine
@every_example
def test_function_modes(where, name):
    """Any mode sees our operator, except that of a default device, which would only slow the call."""
    seen = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "namespace", None))
            return function(*args, **kwargs or {})

    def under(mode):
        with mode:
            return example()

    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        it.assert_alike(lambda: under(Recorder()), example)
        assert "deepgemm_hopper" in seen
        it.assert_alike(lambda: under(torch.device("meta")), example)


@every_machine
@every_example
def test_negative_views(where, name):
    def negative(x):
        view = torch._neg_view(-x)
        assert view.is_neg()
        return view

    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        for argument in {example.factor, *example.written}:
            if (x := example.tensors[argument]).itemsize > 1:
                it.assert_alike(partial(example, **{argument: negative(x)}), example)


def test_the_imaginary_part_of_a_conjugate(device):
    z = torch.randn(4, 128, dtype=torch.complex64, device=device)
    data, scales = deep_gemm.per_token_cast_to_fp8(z.conj().imag)
    torch.testing.assert_close(data.float() * scales, -z.imag, rtol=0.07, atol=0.01)


@every_machine
def test_a_lazy_tensor_of_zeros(where):
    with machine(where) as it:
        example = EXAMPLES["dense"](it.device)
        zeros = torch._efficientzerotensor(128, device=it.device)
        it.assert_alike(lambda: example(bias=zeros), lambda: example(bias=torch.zeros(128, device=it.device)))
        with pytest.raises(RuntimeError, match="immutable"):
            example(d=torch._efficientzerotensor((9, 128), dtype=torch.bfloat16, device=it.device))


@every_machine
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_casts_each_matrix(where):
    def scales_of(x):
        return deep_gemm.per_token_cast_to_fp8(x)[1]

    with machine(where) as it:
        x = torch.randn(3, 4, 256, device=it.device)
        it.assert_alike(lambda: [torch.vmap(scales_of)(x)], lambda: [torch.stack([*map(scales_of, x)])])


@every_machine
@pytest.mark.parametrize("offset", [0, 64])
def test_a_tensor_whose_memory_was_freed_is_refused(where, offset):
    with machine(where) as it:
        example = EXAMPLES["dense"](it.device)
        bias = torch.ones(offset + 128, device=it.device)[offset:]
        example(bias=bias)
        bias.untyped_storage().resize_(0)
        with pytest.raises(InputError, match=r"`bias` has shape \(128,\), but no memory"):
            example(bias=bias)


@every_machine
@pytest.mark.parametrize("name", ["dense", "cast", "moe"])
@pytest.mark.parametrize("kind", ["sparse", "nested", "jagged"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_sparse_and_nested_tensors_are_refused(where, name, kind):
    with machine(where) as it:
        example = EXAMPLES[name](it.device)
        x, layout = example.tensors[example.factor], torch.jagged if kind == "jagged" else torch.strided
        example()
        odd = x.to_sparse() if kind == "sparse" else torch.nested.nested_tensor([*x], layout=layout)
        with pytest.raises(InputError, match="must be a plain, strided tensor"):
            example(**{example.factor: odd})


@pytest.mark.heavy
def test_a_torch_with_no_dlpack_exchange_api_is_read_through_attributes():
    script = "import sys, pytest, torch; torch.Tensor.__dlpack_c_exchange_api__ = None; sys.exit(pytest.main())"
    selection = "-q", "-x", "-m", "not heavy", "-k", "dense or freed or overlap or slices"
    command = sys.executable, "-c", script, __file__, "tests/test_overlap.py", *selection
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout
