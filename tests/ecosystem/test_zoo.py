"""Public model families train untouched, and a fault planted in one gets its line."""

import copy

import pytest
import torch
import torchvision
import transformers
from loops import close, identical, rules
from peft import LoraConfig, get_peft_model
from support import line_of
from torchvision.models import detection, get_model
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from gradsafe_plugins import Checker

CLASSIFIERS = {
    **dict.fromkeys(["alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "googlenet", "mnasnet0_5"], 64),
    **dict.fromkeys(["mobilenet_v2", "mobilenet_v3_small", "regnet_y_400mf", "resnet18", "resnext50_32x4d"], 64),
    **dict.fromkeys(["shufflenet_v2_x0_5", "squeezenet1_1", "swin_t"], 64),
    "inception_v3": 80,
}
SEGMENTERS = ["deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large", "fcn_resnet50"]


def first_output(output):
    return (
        next(iter(output.values())) if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output
    )


def vision(build, size):
    return lambda: (build(), lambda model: first_output(model(torch.randn(2, 3, size, size))).pow(2).mean())


def detector(build):
    def loss(model):
        target = {
            "boxes": torch.tensor([[4.0, 4.0, 50.0, 50.0]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
            "keypoints": torch.tensor([[[20.0, 20.0, 1.0]] * 2]),
        }
        return sum(model([torch.rand(3, 64, 64) for _ in range(2)], [target, target]).values())

    return lambda: (build(), loss)


def on_pyramid(kind, layers=None, **options):
    blocks = torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256) if layers else None
    return detector(
        lambda: kind(
            resnet_fpn_backbone(
                backbone_name="resnet18",
                weights=None,
                norm_layer=torch.nn.BatchNorm2d,
                returned_layers=layers,
                extra_blocks=copy.deepcopy(blocks),
            ),
            num_classes=2,
            min_size=64,
            max_size=64,
            **options,
        )
    )


def language(kind, config):
    def loss(model):
        tokens = torch.randint(50, (2, 8))
        return model(input_ids=tokens, labels=tokens).loss

    return lambda: (kind(copy.deepcopy(config)), loss)


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TRANSFORMERS = {
    "gpt2": language(
        transformers.GPT2LMHeadModel,
        transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, use_cache=False),
    ),
    "bert": language(transformers.BertForMaskedLM, transformers.BertConfig(vocab_size=50, **SMALL)),
    "t5": language(
        transformers.T5ForConditionalGeneration,
        transformers.T5Config(
            vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
        ),
    ),
    "vit": lambda: (
        transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **SMALL)),
        lambda model: model(pixel_values=torch.randn(2, 3, 16, 16), labels=torch.tensor([0, 1])).loss,
    ),
}
FEW_PROPOSALS = {"box_batch_size_per_image": 4, "rpn_post_nms_top_n_train": 4}
OPTIONS = {name: {"init_weights": False, "aux_logits": False} for name in ("googlenet", "inception_v3")}
VISION = {
    **{
        name: vision(lambda name=name: get_model(name, num_classes=3, **OPTIONS.get(name, {})), size)
        for name, size in CLASSIFIERS.items()
    },
    **{
        name: vision(lambda name=name: get_model(name, weights_backbone=None, num_classes=2), 32) for name in SEGMENTERS
    },
    "vgg": vision(lambda: torchvision.models.vgg.make_layers([8, "M", 8, "M"], batch_norm=True), 32),
    "vit_b": vision(lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3), 32),
    "maxvit": vision(lambda: torchvision.models.MaxVit((32, 32), 8, 2, [8, 16], [1, 1], 8, 0.1, num_classes=3), 32),
    "faster_rcnn": on_pyramid(detection.FasterRCNN, **FEW_PROPOSALS),
    "mask_rcnn": on_pyramid(detection.MaskRCNN, **FEW_PROPOSALS),
    "keypoint_rcnn": on_pyramid(detection.KeypointRCNN, num_keypoints=2, **FEW_PROPOSALS),
    "retinanet": on_pyramid(detection.RetinaNet, [2, 3, 4]),
    "fcos": on_pyramid(detection.FCOS, [2, 3, 4]),
    "ssdlite": detector(lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2)),
}


def trained(build, prepare=lambda model: model, autocast=False):
    torch.manual_seed(0)
    model, loss = build()
    model = prepare(model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast):
            value = loss(model)
        value.backward()
        optimizer.step()
    return list(model.state_dict().values())


def assert_untouched(*arguments):
    with Checker(check_iters=2) as checker:
        got = trained(*arguments)
    assert rules(checker.report) == []
    assert checker.report.checked.saved_tensors > 0
    assert identical(got, trained(*arguments))


@pytest.mark.parametrize("name", VISION)
def test_torchvision(name):
    assert_untouched(VISION[name])


def checkpointed(reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    return prepare


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))


MODES = {
    "plain": (lambda model: model, False),
    "checkpoint": (checkpointed(False), False),
    "reentrant": (checkpointed(True), False),
    "autocast": (checkpointed(False), True),
    "lora": (with_lora, False),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name, mode):
    assert_untouched(TRANSFORMERS[name], *MODES[mode])


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (VISION["resnet18"], "layer2.0"),
        (VISION["squeezenet1_1"], "features.1"),
        (TRANSFORMERS["t5"], "encoder.block.0.layer.1.DenseReluDense.act"),
    ],
)
def test_a_planted_fault_gets_its_line(build, layer):
    def in_place(module, inputs, output):
        output *= 0.5  # planted

    def plant(hook):
        return lambda model: (model.get_submodule(layer).register_forward_hook(hook), model)[1]

    with pytest.raises(RuntimeError, match="inplace"):
        trained(build, plant(in_place))
    with Checker(check_iters=2) as checker:
        got = trained(build, plant(in_place))
    assert close(got, trained(build, plant(lambda module, inputs, output: output * 0.5)))
    assert [finding.culprit.line for finding in checker.report.findings] == [line_of(in_place, "# planted")]
