"""`convert` converts, or says that it did not."""

import copy

import pytest
import torch
from torch import nn

from deep_gemm.nn import Fp8Linear, convert
from deep_gemm.testing import assert_bitwise_equal

pytestmark = pytest.mark.filterwarnings("error:deep_gemm.nn.convert")


class Conv1D(nn.Module):
    """As in transformers' GPT-2."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, 24))


def mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))


def test_it_keeps_objects_and_obeys_the_filter():
    model = nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(8, 8), nn.ReLU()), "head": nn.Linear(8, 8)})
    model["again"] = model["mlp"][0]
    parameters = list(model.parameters())
    assert convert(model, lambda name, layer: name != "head", requantize_weight=True) is model
    assert [name for name, layer in model.named_modules() if isinstance(layer, Fp8Linear)] == ["mlp.0"]
    assert model["again"] is model["mlp"][0] and model["again"].requantize_weight
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert type(copy.deepcopy(convert(nn.Linear(8, 8)))) is Fp8Linear


@pytest.mark.parametrize("order", ["hook convert", "convert hook", "hook convert unhook", "hook unhook convert"])
def test_fp8_runs_under_the_hooks_of_accelerate(device, order, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = mlp(), torch.randn(5, 128, device=device)
    main = 0 if device == "cuda" else "cpu"
    expected = convert(copy.deepcopy(model)).to(device)(x)
    steps = {
        "convert": lambda: convert(model),
        "hook": lambda: accelerate.dispatch_model(
            model, {"0": main, "1": main, "2": "disk"}, main, offload_dir=tmp_path
        ),
        "unhook": lambda: accelerate.hooks.remove_hook_from_module(model, recurse=True).to(device),
    }
    for step in order.split():
        steps[step]()
    assert model[2].weight.is_meta == ("unhook" not in order)
    assert_bitwise_equal(model(x), expected)


@pytest.mark.parametrize("hook", [None, "inside", "outside"])
def test_a_layer_with_its_own_forward_is_left_and_named(hook):
    model = mlp()
    hooks = hook and pytest.importorskip("accelerate.hooks")
    if hook == "inside":
        hooks.add_hook_to_module(model[2], hooks.ModelHook())
    model[2].forward = lambda x: nn.functional.linear(x, model[2].weight)
    if hook == "outside":
        hooks.add_hook_to_module(model[2], hooks.ModelHook())
    with pytest.warns(UserWarning, match=r"converted 1 layer and left others: `forward` was replaced .*\(2\)"):
        convert(model)
    assert (type(model[0]), type(model[2])) == (Fp8Linear, nn.Linear)


@pytest.mark.parametrize(
    ("model", "accepts", "words"),
    [
        (lambda: nn.Sequential(*(Conv1D() for _ in range(5))), True, r"nothing: Conv1D is no nn.Linear.*2 and 2 more"),
        (lambda: nn.Sequential(Conv1D(), nn.Linear(8, 8)), True, "1 layer and left others: Conv1D"),
        (lambda: nn.MultiheadAttention(8, 1), True, r"is a subclass of nn.Linear.*\(out_proj\)"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(8)), True, "1 layer and left others: LazyLinear"),
        (lambda: nn.Embedding(8, 8), True, "nothing: Embedding holds no nn.Linear"),
        (lambda: convert(mlp()), True, "nothing: it found 2 layers in FP8 already"),
        (mlp, False, "nothing: `filter` refused 2 layers"),
    ],
)
def test_it_says_what_it_left_and_why(model, accepts, words):
    model = model()
    with pytest.warns(UserWarning, match=words) as caught:
        convert(model, lambda name, layer: accepts)
    assert [warning.filename for warning in caught] == [__file__]
