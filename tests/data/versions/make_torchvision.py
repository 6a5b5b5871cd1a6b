"""Write transforms and models with the installed torchvision, with their answers.

Usage: python make_torchvision.py FOLDER [--large]. The large models are too large to keep.
"""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import models, ops  # noqa: F401 - the cases use them
from torchvision import transforms as T  # noqa: F401

TRANSFORMS = """
T.Resize(8)
T.Resize((5, 9), T.InterpolationMode.BICUBIC)
T.Resize(8, 2)
T.Compose([T.Resize(12), T.CenterCrop(8), T.Grayscale(3)])
T.RandomResizedCrop(6)
T.RandomCrop(8, padding=2)
T.RandomHorizontalFlip(1)
T.RandomRotation(30)
T.RandomAffine(20, (0.1, 0.1), (0.9, 1.1), 5)
T.RandomPerspective(p=1)
T.ColorJitter(0.3, 0.3, 0.3)
T.GaussianBlur(3)
T.Pad(2, padding_mode="reflect")
T.RandomApply([T.RandomGrayscale(1)], 1)
T.RandomChoice([T.CenterCrop(4)])
T.RandomOrder([T.CenterCrop(4)])
T.RandomAutocontrast(1)
T.RandomErasing(1)
T.Normalize([0.5] * 3, [0.2] * 3)
T.Compose([T.ToTensor(), T.Resize(8), T.ToPILImage()])
T.AutoAugment()
T.RandAugment()
T.TrivialAugmentWide()
models.ResNet18_Weights.DEFAULT.transforms(crop_size=6, resize_size=8)
v2().Compose([v2().Resize(8), v2().CenterCrop(6), v2().RandomHorizontalFlip(1)])
v2().Normalize([0.5] * 3, [0.2] * 3)
"""
MODELS = """
models.mobilenet_v2(width_mult=0.01, inverted_residual_setting=[[2, 8, 2, 2]]).features[:2]
models.mobilenet_v3_small().features[:3]
models.efficientnet_b0().features[:2]
models.ShuffleNetV2([1, 1, 1], [4, 8, 8, 8, 8], num_classes=3)
models.DenseNet(2, (1, 1), 4, 1, num_classes=3)
models.VisionTransformer(64, 16, 1, 2, 4, 4, num_classes=3)
models.SwinTransformer([4, 4], 4, [2, 1], [1, 1], [4, 4], num_classes=3)
ops.misc.FrozenBatchNorm2d(3)
models.detection.rpn.RPNHead(3, 2)
"""
LARGE = """resnet18 resnext50_32x4d squeezenet1_1 mobilenet_v2 mobilenet_v3_small mnasnet0_5
googlenet inception_v3 efficientnet_b0 regnet_y_400mf convnext_tiny quantization.mobilenet_v2
segmentation.lraspp_mobilenet_v3_large segmentation.deeplabv3_mobilenet_v3_large
detection.fasterrcnn_mobilenet_v3_large_320_fpn detection.retinanet_resnet50_fpn
detection.maskrcnn_resnet50_fpn detection.ssdlite320_mobilenet_v3_large"""
PIXELS = (np.arange(16 * 20 * 3) ** 2 % 251).astype("uint8").reshape(16, 20, 3)
INPUTS = {
    "image": lambda: Image.fromarray(PIXELS),
    "tensor": lambda: torch.tensor(PIXELS).permute(2, 0, 1) / 255.0,
    "batch": lambda: torch.arange(3 * 64 * 64.0).sin().reshape(1, 3, 64, 64),
    "large": lambda: torch.arange(3 * 96 * 96.0).sin().reshape(1, 3, 96, 96),
}


def v2():
    return __import__("torchvision.transforms.v2").transforms.v2


def large(name):
    options = {"pretrained_backbone": False} if name.startswith(("det", "seg")) else {}
    if name.startswith("det"):
        options.update(num_classes=3, min_size=96, max_size=96)
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    return eval(f"models.{name}")(**options)


def answer_of(model, kind):
    torch.manual_seed(0)
    with torch.no_grad():
        if isinstance(model, models.detection.rpn.RPNHead):
            return model([INPUTS[kind]()])[0][0][..., :4, :4].numpy()
        answer = model(INPUTS[kind]())
    answer = answer[0]["scores"][:5] if type(answer) is list else answer
    return np.asarray(answer["out"] if isinstance(answer, dict) else answer, "float32")


if __name__ == "__main__":
    cases = [(case, k) for case in TRANSFORMS.strip().splitlines() for k in ("image", "tensor")]
    cases += [(case, "batch") for case in MODELS.strip().splitlines()]
    cases += [(f"large({name!r})", "large") for name in LARGE.split() if "--large" in sys.argv]
    written = {}
    for case, kind in cases:
        try:
            model = eval(case)
            answer = answer_of(model if kind in ("image", "tensor") else model.eval(), kind)
        except Exception as error:  # this release lacks it, or it takes the other kind of input
            print(f"left out {case} of {kind}: {error!r:.80}")
            continue
        torch.save(model, file := io.BytesIO())
        written[case, kind] = file.getvalue(), answer
    name = f"torchvision-{torchvision.__version__.partition('+')[0]}.pkl"
    Path(sys.argv[1], name).write_bytes(pickle.dumps(written, 4))
