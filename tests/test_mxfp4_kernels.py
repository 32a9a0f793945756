"""Every MXFP4 kernel, whether or not these small shapes would choose it. `test_tactics.py` has their clusters."""

import pytest
import torch

from deep_gemm.configs import dense, epilogues, grouped, tactic
from deep_gemm.configs.experts import few_tokens, sorted_pairs
from deep_gemm.runtime import plan
from tests.stub_driver import fake_hopper
from tests.support.cases import Contiguous, Dense, Masked
from tests.support.mxfp4_cases import Activated, Experts

pytestmark = pytest.mark.filterwarnings("ignore::deep_gemm.runtime.device.ReferenceWarning")

K = 1120  # The last block is partial, and a stage of two blocks is half empty.


def each_of(*lists):
    configs = [config for configs in lists for config in configs if config.formats.packed]
    return pytest.mark.parametrize("config", configs, ids=lambda config: config.spec.name)


@pytest.fixture(params=["stub", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, config):
    """Checks a case's result on a GPU. On the stub driver, it checks that the case does launch the kernel."""

    def on_the_stub(make_case):
        case = make_case("cpu")
        with fake_hopper() as driver:
            case.launch()
            assert config.spec in [launch.spec for launch in driver.launches]

    plan.cache.clear()
    yield on_the_stub if request.param == "stub" else lambda make_case: make_case("cuda").run()
    plan.cache.clear()


def is_linear(config):
    return isinstance(config.epilogue, epilogues.Linear)


@each_of(dense.SWAP_AB, dense.STANDARD)
def test_dense(config, run, monkeypatch):
    make_tactic = tactic.one_tile if config.swap_ab else tactic.persistent
    monkeypatch.setattr(dense, "choose", lambda problem: make_tactic(problem, config))
    m, dtype = config.rows + 5, torch.float32 if config.epilogue == epilogues.STAGED_32 else torch.bfloat16
    if is_linear(config):
        run(lambda device: Dense(device, m, 328, K, dtype=dtype, bias=torch.float32, values="integer").in_mxfp4())
    else:
        run(lambda device: Activated(device, "dense", [m], 352, K, config.epilogue.gated))


@each_of(grouped.M_GROUPED, grouped.SWAP_AB, grouped.GATHERING)
def test_grouped(config, run, monkeypatch):
    monkeypatch.setattr(grouped, "choose_m_grouped", lambda *_: grouped.m_grouped_tactic(config, 6, False, False))
    sizes = [1, 0, config.rows + 5, 17, config.rows - 2]
    if is_linear(config):
        run(lambda device: Contiguous(device, "ragged", sizes, 328, K, values="integer").in_mxfp4())
        run(lambda device: Masked(device, sizes, config.rows + 8, 328, K, values="integer").in_mxfp4())
    else:
        for form in ("ragged", "masked"):
            run(lambda device, form=form: Activated(device, form, sizes, 352, K, config.epilogue.gated))


@each_of(grouped.M_GROUPED, grouped.SWAP_AB, grouped.GATHERING)
def test_in_a_layer(config, run, monkeypatch):
    def choose(layer, limits, choose=sorted_pairs.choose):
        tactics = list(choose(layer, limits))
        tactics[is_linear(config)] = grouped.m_grouped_tactic(config, limits.sms, False, False)
        return tuple(tactics)

    monkeypatch.setattr(few_tokens, "suits", lambda *_: False)
    monkeypatch.setattr(sorted_pairs, "choose", choose)
    run(lambda device: Experts(device, 70, gated=is_linear(config) or config.epilogue.gated))


@each_of(few_tokens.CONFIGS)
def test_few_tokens(config, run, monkeypatch):
    def choose(layer, limits, choose=few_tokens.choose):
        tactics = list(choose(layer, limits))
        usual = tactics[is_linear(config)]
        tactics[is_linear(config)] = few_tokens.tactic(config, usual.ctas, usual.cluster.k)
        return tuple(tactics)

    monkeypatch.setattr(few_tokens, "suits", lambda *_: True)
    monkeypatch.setattr(few_tokens, "choose", choose)
    run(lambda device: Experts(device, config.rows - 1, gated=is_linear(config) or config.epilogue.gated))
