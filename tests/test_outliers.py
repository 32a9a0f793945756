"""What outliers do to weight gradients."""

import pytest
import torch

from deep_gemm.nn import fp8_grouped_linear, fp8_linear
from deep_gemm.reference.quantize import cast_to_fp8
from tests.support.training import error, plain_experts, step

TOKENS, FEATURES, SIZE = 1024, 512, 10_000

PLACES = "nowhere", "scattered", "features", "tokens"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def outliers(where):
    return {
        "nowhere": torch.tensor(False),
        "scattered": torch.rand(TOKENS, FEATURES) < 1 / 4096,
        "features": torch.arange(FEATURES) % 128 == 7,
        "tokens": torch.arange(TOKENS)[:, None] % 128 == 5,
    }[where].expand(TOKENS, FEATURES)


def factor(ordinary, chosen, which):
    """Makes the largest or the median of the `chosen` values `SIZE` times the median of the `ordinary` ones."""
    return SIZE * ordinary.abs().median() / (chosen.abs().max() if which == "largest" else chosen.abs().median())


def by_feature(values):
    data, scales = cast_to_fp8(values, 128, 1, use_ue8m0=False)
    return data.float() * scales.repeat_interleave(128, dim=0)


def one_group(x, weight):
    return fp8_grouped_linear(x, weight[None], torch.tensor([len(x)], dtype=torch.int32, device=x.device))


@pytest.mark.parametrize("layer", [fp8_linear, one_group])
@pytest.mark.parametrize("which", ["largest", "median"])
@pytest.mark.parametrize("where", PLACES)
def test_the_error_is_that_of_a_scale_for_each_feature(device, layer, where, which):
    x, grad, mask = torch.randn(TOKENS, FEATURES), torch.randn(TOKENS, 256).bfloat16(), outliers(where)
    if mask.any():
        x[mask] *= factor(x, x[mask], which)
    x, weight = x.bfloat16(), torch.zeros(256, FEATURES, device=device, requires_grad=True)
    ours = torch.autograd.grad(layer(x.to(device), weight), weight, grad.to(device))[0].cpu()
    exact, finest = grad.float().T @ x.float(), by_feature(grad).T @ by_feature(x)
    columns = [slice(None)] if where == "tokens" else [slice(None), ~mask.any(dim=0)]
    errors = [100 * error(result[:, own], exact[:, own]) for own in columns for result in (ours, finest)]
    assert errors[0::2] == pytest.approx(errors[1::2], abs=0.1)


@pytest.mark.parametrize(("which", "expected"), [(None, 6.0), ("largest", 6.0), ("median", 6.6)])
def test_features_between_the_products_of_experts(device, which, expected):
    """On the other columns of the gradient of `down`, which has the errors of the weights' blocks too."""
    inner, x = 256, torch.randn(TOKENS, FEATURES).bfloat16()
    gate_up, down = torch.randn(2, 2 * inner, FEATURES) / FEATURES**0.5, torch.randn(2, FEATURES, inner) / inner**0.5
    gate, up = (x.float() @ gate_up.mT).chunk(2, dim=2)
    activated = torch.nn.functional.silu(gate) * up
    if which:
        gate_up[:, inner + 7 :: 128] *= factor(activated, activated[..., 7::128], which)
    routing = {"topk_ids": torch.tensor([0, 1]).repeat(TOKENS, 1), "topk_weights": torch.rand(TOKENS, 2)}
    call = {name: each.to(device) for name, each in {"x": x, "gate_up": gate_up, "down": down, **routing}.items()}
    call["down"].requires_grad_()
    ordinary = torch.arange(inner) % 128 != 7
    ours, exact = (each["down"].cpu()[..., ordinary] for each in (step(call), step(call, plain_experts)))
    assert 100 * error(ours, exact) == pytest.approx(expected, abs=0.3)
