"""Classifiers from timm, torchvision and transformers, each with its own resize, normalisation and class names."""

import difflib
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.core.validation import at_least, one_of
from squall.data.classes import BACKGROUND, IMAGENET_CLASSES, imagenet
from squall.data.pixels import pixels_of
from squall.data.resize import Resize
from squall.nets.normalize import Normalize

# timm counts the width of an embedding as `num_classes`, and only the name tells such weights from a classifier's.
LEARNED_WITHOUT_CLASSES = re.compile(r"clip|_pe_|dino")
TUNED_ON_IMAGENET = re.compile(r"in\d+k")


@dataclass(frozen=True)
class Classifier:
    """A model, and what is known about its input and output.

    Attributes:
        module: From float `(N, C, H, W)` images in [0, 1] to `(N, classes)` logits.
        resize: How to bring an image to its input size; None to leave images as they are.
        classes: The name of each output, or None.
    """

    module: nn.Module
    resize: Resize | None = None
    classes: list[str] | None = None


def timm_classifier(
    name: str, *, pretrained: bool = True, classes: int | None = None, any_head: bool = False
) -> Classifier:
    """A timm model in eval mode. With `classes`, it gets a new, untrained head of that many outputs.

    Weights that give features or an embedding are refused, unless the caller will replace `any_head` that they have.
    """
    import timm

    if classes is not None:
        at_least(1, classes=classes)
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    try:
        net: Any = timm.create_model(name, pretrained=pretrained)
    except Exception as error:  # timm and the hub client have no common base for their errors.
        cure = "check the name with timm.list_pretrained(), and the connection"
        raise InputError(f"timm:{name} cannot be loaded ({error}); {cure}") from None
    if classes is not None:
        net.reset_classifier(classes)
    elif not any_head and (not net.num_classes or gives_embedding(net.pretrained_cfg)):
        raise InputError(f"timm:{name} gives features or an embedding and has no classifier; choose a fine-tuned model")

    config = timm.data.resolve_model_data_config(net)
    if config["crop_mode"] not in ("center", "squash") or config["crop_pct"] > 1:
        raise InputError(f"timm:{name} pads its images, which Squall's resize does not; load it in a file of your own")
    channels, height, width = config["input_size"]
    squash = config["crop_mode"] == "squash"
    resize = Resize((height, width), config["crop_pct"], config["interpolation"], channels, squash)
    module = nn.Sequential(Normalize(config["mean"], config["std"]), net).eval()
    return Classifier(module, resize, _timm_classes(net) if classes is None else None)


def gives_embedding(config: dict[str, Any]) -> bool:
    """Whether timm's `config` is that of weights whose head was trained on no classes, as a CLIP image tower's is."""
    import timm

    return not config.get("label_names") and any(
        LEARNED_WITHOUT_CLASSES.search(name)
        and not TUNED_ON_IMAGENET.search(name)
        and timm.get_pretrained_cfg_value(name, "num_classes") == config["num_classes"]
        for name in timm.list_pretrained(f"{config['architecture']}.{config.get('tag') or '*'}")
    )


def _timm_classes(net: Any) -> list[str] | None:
    from timm.data import infer_imagenet_subset

    names = net.pretrained_cfg.get("label_names")
    if isinstance(names, dict):  # timm allows gaps here, and JSON has turned the numbers into text.
        return [str(names.get(str(number), f"unnamed output {number}")) for number in range(net.num_classes)]
    if names:
        return list(map(str, names))
    subset = infer_imagenet_subset(net)
    return list(imagenet(subset).label_descriptions()) if subset else _unnamed_classes(net.num_classes)


def _unnamed_classes(outputs: int) -> list[str] | None:
    """A head of 1,001 is TensorFlow's for ImageNet. Without its names, ImageNet's numbers would be off by one."""
    return [BACKGROUND, *imagenet().label_descriptions()] if outputs == IMAGENET_CLASSES + 1 else None


def torchvision_classifier(name: str, *, pretrained: bool = True) -> Classifier:
    """A torchvision model in eval mode: `resnet50` with its default weights, or `resnet50.IMAGENET1K_V1`."""
    from torchvision import models

    network, _, version = name.partition(".")
    if network not in (known := models.list_models(models)):
        close = difflib.get_close_matches(network, known, 1)
        cure = f"did you mean {close[0]}?" if close else "torchvision.models.list_models() names them"
        raise InputError(f"torchvision has no classifier {network!r}; {cure}")
    if network in ("googlenet", "inception_v3") and not pretrained:
        raise InputError(
            f"no file of weights says whether {network} had transform_input; build it in a function of your own"
        )
    versions = models.get_model_weights(network).__members__
    one_of(versions, weights=version.upper() or "DEFAULT")
    weights = versions[version.upper() or "DEFAULT"]
    try:
        net = models.get_model(network, weights=weights if pretrained else None)
    except OSError as error:
        raise InputError(
            f"the weights of torchvision:{name} cannot be downloaded ({error}); check the connection"
        ) from None
    steps = weights.transforms()
    (side,), (scaled,) = steps.crop_size, steps.resize_size
    resize = Resize((side, side), _crop_share(side, scaled), steps.interpolation.value, 3)
    module = nn.Sequential(Normalize(steps.mean, steps.std), net).eval()
    return Classifier(module, resize, list(imagenet().label_descriptions()))


def _crop_share(side: int, scaled: int) -> float:
    """The share from which `Resize` gets exactly this scaled side back."""
    crop = min(1.0, side / scaled)
    return math.nextafter(crop, 0) if math.floor(side / crop) < scaled else crop


class Logits(nn.Module):
    """A transformers model that returns just its logits."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        return self.net(pixel_values=images).logits


def hf_classifier(name: str, *, any_head: bool = False) -> Classifier:
    """A transformers image classifier in eval mode, from the hub or a local folder with safetensors weights."""
    try:
        from transformers import AutoImageProcessor, AutoModelForImageClassification
    except ImportError:
        raise InputError(f"hf:{name} needs the `transformers` library; run pip install transformers") from None

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        net, loading = AutoModelForImageClassification.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # As with timm.
        cure = "check the name and the connection, and that it is an image classifier with safetensors weights"
        raise InputError(f"hf:{name} cannot be loaded ({error}); {cure}") from None
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked"))
    if missing and not any_head:
        raise InputError(f"hf:{name} has no trained weights for {missing[0]}; choose a fine-tuned classifier")
    if net.config.model_type == "timm_wrapper":
        raise InputError(f"hf:{name} is a timm model; give it as timm:{name}")
    if not net.config.num_labels:
        raise InputError(f"hf:{name} gives features and has no classifier; choose a fine-tuned model")

    resize = _hf_resize(processor, getattr(net.config, "num_channels", 3))
    normalizes = getattr(processor, "do_normalize", False)
    normalize = Normalize(processor.image_mean, processor.image_std) if normalizes else Normalize(0, 1)
    if resize is None or not _matches(processor, resize, normalize):
        raise InputError(
            f"hf:{name} prepares images with a {type(processor).__name__}, whose steps Squall cannot reproduce; "
            "load it in a file of your own, with those steps inside the model"
        )
    names = [net.config.id2label[number] for number in range(net.config.num_labels)]
    unnamed = names == [f"LABEL_{number}" for number in range(len(names))]
    module = nn.Sequential(normalize, Logits(net.float())).eval()
    return Classifier(module, resize, _unnamed_classes(len(names)) if unnamed else names)


def _hf_resize(processor: Any, channels: int) -> Resize | None:
    """The resize that a processor's settings describe, or None where they describe another kind."""
    size = dict(getattr(processor, "size", None) or {})
    shortest, crop = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    height, width = (shortest, shortest) if shortest else (size.get("height"), size.get("width"))
    if not height or not width:
        return None
    squash = not shortest
    if shortest and crop:
        if shortest >= 384 and "ConvNext" in type(processor).__name__:
            crop, squash = 1.0, True
    elif getattr(processor, "do_center_crop", False):
        kept = dict(processor.crop_size)
        crop = _crop_share(kept["height"], height)
        height, width = kept["height"], kept["width"]
    interpolation = Image.Resampling(processor.resample).name.lower()
    return Resize((height, width), crop or 1.0, interpolation, channels, squash, round_down=True)


def _matches(processor: Any, resize: Resize, normalize: Normalize) -> bool:
    """Whether the processor does to a test image what Squall will. Its settings alone do not tell all that it does."""
    blotches = np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8)
    image = Image.fromarray(blotches).resize((403, 300), Image.Resampling.BILINEAR)
    image = image.convert("L") if resize.channels == 1 else image
    theirs = processor(image, return_tensors="pt")["pixel_values"][0]
    ours = torch.tensor(pixels_of(image, resize, resize.channels)) / 255
    return theirs.shape == ours.shape and bool((theirs * normalize.std + normalize.mean - ours).abs().mean() < 1 / 255)
