"""From what the user gave to a defended model and its data, with every mismatch refused before training starts."""

import copy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.core.validation import check_classes
from squall.data import Resize
from squall.defenses.barrage import barrages_in
from squall.defenses.noise import noises_in
from squall.models import checkpoints, open_model
from squall.models.attributes import as_classifier, check_class_order, native_size
from squall.models.checkpoints import Architecture
from squall.nets import registry
from squall.nets.heads import replace_head
from squall.nets.pretrained import Classifier
from squall.runtime import files
from squall.runtime.outputs import as_logits
from squall.training.datasets import TrainingData, open_training_data
from squall.training.recipe import Recipe
from squall.training.start import Start


@dataclass(frozen=True)
class Job:
    """`model` is Squall's own copy, defended, in float32 on the CPU. `notes` go into its config.json.

    `net` names the network, and `start` describes it if it came with weights.
    """

    model: nn.Module
    architecture: Architecture
    dataset: TrainingData
    notes: dict[str, Any]
    net: str
    resize: Resize | None
    start: Start | None


def prepare(model: nn.Module | None, data: Any, recipe: Recipe) -> Job:
    """New weights and the noise's start are drawn from torch's generator."""
    name, width, given = starting_point(model, recipe)
    learned = {}
    if model is None and given and not recipe.net.startswith(registry.LIBRARIES):  # an earlier run
        learned, given = noises_in(given.module), replace(given, module=checkpoints.undefended(given.module))
    resize = given.resize if given else None
    if recipe.size:
        resize = replace(resize, size=(recipe.size,) * 2) if resize else Resize((recipe.size,) * 2)
    labelled = recipe.objective != "adapt"
    new_head = given is None or (model is None and recipe.net.startswith(registry.LIBRARIES) and recipe.head == "new")
    known_classes = given.classes if given and not new_head else None
    dataset = open_training_data(data, resize, known_classes, labelled)
    example = next(dataset.read(torch.arange(1), 1))[0].cpu().float()
    channels, sides = example.shape[1], (example.shape[2], example.shape[3])

    if new_head and dataset.class_count() < 2:
        raise InputError("there is only one class; training needs two or more")
    start = None if given is None else Start.of(given.module)
    if given is None:
        net = registry.build(recipe.net, classes=dataset.class_count(), channels=channels, width=width)
    else:
        net = given.module
        if new_head:
            replace_head(net[1], dataset.class_count())  # type: ignore[index]
    outputs = count_outputs(net, example)
    if labelled and known_classes:
        check_class_order(net, data, outputs)
    if labelled and dataset.labels is not None:
        check_classes(dataset.labels, outputs)

    architecture = Architecture(
        net=name,
        width=width,
        shape=(channels, *sides),
        outputs=outputs,
        barrage=max(recipe.barrage) if isinstance(recipe.barrage, tuple) else recipe.barrage,
        **recipe.model_dump(include={"noise", "rank", "per_layer", "exclude"}),
    )
    classes = known_classes or (dataset.classes if labelled else None)
    resize = dataset.resize or resize
    words = recipe.net if model is None else f"a module of your own ({type(model).__name__})"
    notes = {
        "classes": classes if classes and len(classes) == outputs else None,
        "resize": asdict(resize) if resize else None,
    }
    defended = architecture.defend(net, example)
    for place, noise in noises_in(defended).items():
        if place in learned:
            noise.inherit(learned[place])
    return Job(
        defended,
        architecture,
        dataset,
        notes,
        words,
        resize or native_size(architecture.shape),
        start,
    )


def starting_point(model: nn.Module | None, recipe: Recipe) -> tuple[str | None, int, Classifier | None]:
    """The network's name and width, and the network itself unless it must be built to fit the data."""
    if model is not None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be an nn.Module, or None for the recipe's net, not {model!r:.60}")
        if recipe.barrage and barrages_in(model):
            raise InputError("the model has a barrage and the recipe adds another; pass the plain network")
        return None, recipe.width, as_classifier(copy.deepcopy(model).to("cpu", torch.float32))
    if recipe.net.startswith(registry.LIBRARIES):
        return recipe.net, recipe.width, registry.from_library(recipe.net, recipe.pretrained, recipe.head == "new")
    if ((folder := Path(recipe.net).expanduser()) / files.SETTINGS).is_file():
        earlier, run = checkpoints.read_architecture(folder), open_model(str(folder))
        return earlier.net, earlier.width, run
    if recipe.objective == "adapt":
        raise InputError(f"net={recipe.net!r} is untrained, so it cannot teach; set net to timm:NAME or a run's folder")
    return recipe.net, recipe.width, None


@torch.no_grad()
def count_outputs(net: nn.Module, example: Tensor) -> int:
    """Calls `net`, which also gives its lazy layers their sizes."""
    shape = tuple(example.shape[1:])
    try:
        logits = as_logits(net.eval()(pair := torch.cat([example, example])), net, pair)
    except (RuntimeError, AssertionError) as error:  # timm asserts its input size
        raise InputError(f"the model cannot take images of shape {shape}: {error}; resize them to fit") from error
    if logits.min() >= 0 and torch.allclose(logits.sum(1), logits.new_ones(2)):
        raise InputError("the model returns probabilities; remove its last softmax, since training needs logits")
    return logits.shape[1]
