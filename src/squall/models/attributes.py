"""What a module may carry as attributes: `classes`, its `resize`, and the images that it was `trained_on`.

Squall sets them on the models that it trains or loads.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.data import ImageSet, Resize, open_data
from squall.nets.normalize import Normalize
from squall.nets.pretrained import Classifier


def attach(model: Any, classes: list[str] | None, resize: Resize | None, trained_on: Tensor | None) -> None:
    """A module's own attribute of one of these names stays, if it is of another kind."""
    earlier = training_images(model)
    trained_on = trained_on if earlier is None or trained_on is None else torch.cat([earlier, trained_on]).unique()
    for name, value in (("classes", classes), ("resize", resize), ("trained_on", trained_on)):
        if value is not None and isinstance(getattr(model, name, value), type(value)):
            setattr(model, name, value)


def found(model: nn.Module, name: str) -> list[Any]:
    """The values of this attribute, the outermost first, on the model and within Squall's defences around it.

    Any other module may reorder the outputs or resize the input of those inside it, so the search stops there.
    """
    inside = list(model.children()) if is_squalls(model) else []
    if type(model) is nn.Sequential and len(model) and (name == "classes" or all(map(is_squalls, model[:-1]))):
        inside = [model[-1]]
    own = [] if (value := getattr(model, name, None)) is None else [value]
    return own + [value for module in inside for value in found(module, name)]


def is_squalls(module: nn.Module) -> bool:
    return type(module).__module__.startswith("squall.")


def class_names(model: nn.Module) -> list[str] | None:
    lists = (names for names in found(model, "classes") if isinstance(names, list | tuple) and names)
    return next((list(names) for names in lists if all(isinstance(name, str) for name in names)), None)


def normalization(model: nn.Module) -> dict[str, list[float]] | None:
    """The `mean` and `std` of the model's layer of Squall's that normalises, if it has one."""
    layer = next((layer for layer in model.modules() if isinstance(layer, Normalize)), None)
    if layer is None:
        return None
    return {name: [round(value, 4) for value in getattr(layer, name).flatten().tolist()] for name in ("mean", "std")}


def training_images(model: nn.Module) -> Tensor | None:
    """Their digests, if Squall trained the model or a part of it."""
    digests = [value for module in model.modules() if isinstance(value := getattr(module, "trained_on", None), Tensor)]
    return torch.cat(digests) if digests else None


def as_classifier(model: nn.Module) -> Classifier:
    resizes = (resize for resize in found(model, "resize") if isinstance(resize, Resize))
    return Classifier(model, next(resizes, None), class_names(model))


def opened(data: Any, model: nn.Module) -> Any:
    """`data` as it is; or, for a path, its test split at the model's size and in the model's order of classes."""
    if not isinstance(data, str | Path) or not isinstance(model, nn.Module):
        return data
    classifier = as_classifier(model)
    return open_data(data, "test", resize=classifier.resize, classes=classifier.classes)


def native_size(shape: tuple[int, int, int]) -> Resize | None:
    """The resize to images of this `(C, H, W)`, if image files can have it."""
    return Resize(shape[1:], channels=shape[0]) if shape[0] in (1, 3) else None


def check_class_order(model: nn.Module, data: Any, outputs: int) -> None:
    """Refuse a data set that numbers the model's own classes in another order."""
    ours, theirs = class_names(model), getattr(getattr(data, "dataset", data), "classes", None)
    if not ours or len(ours) != outputs or not isinstance(theirs, list) or not set(theirs) <= set(ours):
        return
    if ours[: len(theirs)] != theirs:
        number = next(number for number, name in enumerate(theirs) if name != ours[number])
        cure = "open it with classes=model.classes" if isinstance(data, ImageSet) else "number it as model.classes does"
        raise InputError(f"class {number} is {theirs[number]!r} in the data and {ours[number]!r} in the model; {cure}")
