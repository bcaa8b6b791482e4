"""A `.pt2` file of torch.export as a model."""

import json
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from squall.core.errors import InputError, error_words
from squall.data import Resize
from squall.models.attributes import native_size
from squall.nets.pretrained import Classifier
from squall.runtime.outputs import as_logits

# What `squall.export` stores beside the graph: the class names and the resize.
NOTES = "squall.json"


class Exported(nn.Module):
    """An exported graph, for a batch of any size. The graph itself takes from `least` to `most` images."""

    def __init__(self, graph: nn.Module, least: int, most: int | None) -> None:
        super().__init__()
        self.graph, self.least, self.most = graph, least, most
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        """The graph keeps the mode in which it was exported."""
        for module in self.modules():
            module.training = False
        return self

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.padded(part) for part in images.split(self.most or len(images))])

    def padded(self, images: Tensor) -> Tensor:
        batch = torch.cat([images, *[images[:1].detach()] * (self.least - len(images))])
        return as_logits(self.graph(batch), self.graph, batch)[: len(images)]


def from_exported(path: Path, device: torch.device | str) -> Classifier:
    notes = {NOTES: ""}
    if not path.is_file():
        raise InputError(f"{path} does not exist; give a file that torch.export.save or squall export wrote")
    try:
        program = move_to_device_pass(torch.export.load(path, extra_files=notes), torch.device(device))
    except Exception as error:  # its errors have no common base
        raise InputError(f"this PyTorch cannot open {path} ({error_words(error)}); export it again") from None
    names = program.graph_signature.user_inputs
    inputs: list[Any] = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or inputs[0].ndim != 4:
        raise InputError(f"{path} does not take one batch of images (N, C, H, W); export the classifier alone")
    batch, *shape = inputs[0].shape
    most: int | None
    if isinstance(batch, int):
        least, most = batch, batch
    else:
        sizes = program.range_constraints[batch.node.expr]
        least, most = int(sizes.lower), int(sizes.upper) if sizes.upper.is_Integer else None
    stored = json.loads(notes[NOTES] or "{}")
    fixed = native_size((shape[0], shape[1], shape[2])) if all(isinstance(side, int) for side in shape) else None
    resize = Resize(**stored["resize"]) if stored.get("resize") else fixed
    return Classifier(Exported(program.module(), least, most), resize, stored.get("classes"))
