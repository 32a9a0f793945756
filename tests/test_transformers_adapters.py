"""peft trains LoRA on frozen layers, and no adapter takes their codes for the weight."""

import copy

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

from deep_gemm.errors import InputError
from deep_gemm.integrations.transformers import from_pretrained
from deep_gemm.nn import FrozenFp8Linear, freeze
from tests.support import tiny_models
from tests.support.tiny_models import FP8_NOISE, TOKENS, distance, kinds, logits


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "float32"), ("gpt_oss", "mxfp4")])
def test_peft_trains_lora_on_frozen_layers(kind, format, device, tmp_path):
    peft = pytest.importorskip("peft")
    path, _ = tiny_models.write(tmp_path, kind, format)
    base, tokens = freeze(from_pretrained(path, device_map=device)), TOKENS.to(device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(trained) == 8 and trained[0].unique().numel() > 256  # It has not been through FP8.
    optimizer, losses = torch.optim.Adam(trained, 1e-2), []
    for _ in range(6):
        losses.append(model(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]

    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(freeze(from_pretrained(path, device_map=device)), tmp_path / "adapter")
    assert torch.equal(logits(reloaded), logits(model))
    with pytest.raises(RuntimeError):  # The sum is no FP8 weight.
        reloaded.merge_and_unload()


@pytest.mark.parametrize("method", ["HRAConfig", "OFTConfig"])
def test_adapters_that_would_take_the_codes_for_the_weight_are_refused(method):
    peft = pytest.importorskip("peft")
    config, model = getattr(peft, method)(target_modules=["q_proj"]), freeze(tiny_models.build("qwen3_moe"))
    before = logits(model)
    with pytest.raises(InputError, match="takes only LoRA, but got peft.tuners"):
        peft.get_peft_model(model, config)
    assert torch.equal(logits(model), before)
    peft.get_peft_model(tiny_models.build("qwen3_moe"), config)  # Any other model still takes them.


def test_freeze_takes_the_layers_under_adapters_and_not_the_adapters():
    peft = pytest.importorskip("peft")
    model = freeze(peft.get_peft_model(tiny_models.build("qwen3_moe"), peft.LoraConfig(target_modules=["q_proj"])))
    frozen = kinds(model, FrozenFp8Linear)
    assert len(frozen) == 8 and sum(name.endswith("q_proj.base_layer") for name in frozen) == 2


@pytest.mark.parametrize("options", [{"use_dora": True}, {"target_parameters": ["mlp.experts.down_proj"]}])
def test_freeze_leaves_layers_whose_adapters_need_the_weight(options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, **options)
    reference = peft.get_peft_model(tiny_models.build("qwen3_moe"), config)
    with pytest.warns(UserWarning, match="its adapter is not plain LoRA"):
        model = freeze(copy.deepcopy(reference))
    assert kinds(model, FrozenFp8Linear) and distance(model, reference) < FP8_NOISE
