"""A trained model on disk: `model.safetensors`, and the `config.json` that says how to build it. Nothing is pickled."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.data import Resize
from squall.defenses.barrage import Barrage
from squall.defenses.noise import Noisy, inject_noise
from squall.models.attributes import attach, native_size
from squall.models.weights import fit_heads, load_exactly
from squall.nets import registry
from squall.runtime import files
from squall.runtime.files import CONFIG, WEIGHTS
from squall.runtime.seeding import seeded

TRAINED_ON = "trained_on.safetensors"


class Architecture(BaseModel):
    """How to build a model, short of its weights. `net` is None for a network of the user's own."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    net: str | None
    width: PositiveInt
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]  # of one image
    outputs: PositiveInt
    # No defaults: a key that has gone missing must not drop a defence.
    noise: Literal["none", "weights", "activations", "both"]
    rank: int
    per_layer: bool
    barrage: int
    exclude: tuple[str, ...]

    @property
    def prefix(self) -> str:
        """What `defend` puts in front of the network's keys."""
        return "1." * bool(self.barrage) + "net." * (self.noise != "none")

    def defend(self, net: nn.Module, example: Tensor) -> nn.Module:
        """`net` with the noise in it and the barrage in front of it."""
        if self.noise != "none":
            net = inject_noise(net, self.rank, self.noise, example=example, per_layer=self.per_layer)
        return nn.Sequential(Barrage(self.barrage, exclude=self.exclude), net) if self.barrage else net


def split_barrage(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The barrage at the front of `model`, or else the identity, and all that follows it."""
    if type(model) is nn.Sequential and len(model) > 1 and isinstance(model[0], Barrage):
        return model[0], model[1] if len(model) == 2 else model[1:]
    return nn.Identity(), model


def undefended(model: nn.Module) -> nn.Module:
    """A copy of the network in `model`, without the barrage and the noise."""
    net = split_barrage(model)[1]
    return net.without_noise() if isinstance(net, Noisy) else deepcopy(net)


def save(folder: Path, weights: Mapping[str, Tensor], architecture: Architecture, notes: Mapping[str, Any]) -> None:
    """Write a checkpoint. `notes` join the architecture at the top level of config.json."""
    files.write_tensors(folder / WEIGHTS, weights)
    files.write_json(folder / CONFIG, {"model": architecture.model_dump(), **notes})


def read_architecture(folder: Path) -> Architecture:
    if folder.is_file():
        raise InputError(f"{folder} is a file; give the folder that holds {WEIGHTS} and {CONFIG}. No pickle is loaded")
    try:
        return Architecture.model_validate(files.read_json(folder / CONFIG).get("model"))
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, ("model", *fault["loc"])))
        raise InputError(f"{folder / CONFIG} is not that of a training run: {key}: {fault['msg']}") from None


def load(folder: str | Path, net: nn.Module | None = None) -> nn.Module:
    """The classifier that a training run saved, with its defences, on the CPU and in eval mode.

    It maps images `(N, C, H, W)` in [0, 1] to logits. Loading neither seeds nor advances any generator. A checkpoint
    holds no code, so a run that trained a module of your own needs a like one as `net`, which is left unchanged.
    """
    folder = Path(folder).expanduser()
    architecture, weights = read_architecture(folder), files.read_tensors(folder / WEIGHTS)
    with seeded(0, "load"):  # building draws starting weights, which must not use up the host's draws
        if net is not None:
            net = deepcopy(net).to("cpu", torch.float32)
            # The run's weights lie under the keys of any defences around the network.
            fit_heads(net, {key.removeprefix(architecture.prefix): tensor for key, tensor in weights.items()})
        elif architecture.net is None:
            cure = "name it with --net file.py:function, or use squall.load(folder, net=YourNet())"
            raise InputError(f"{folder} holds weights for a module of your own; {cure}")
        else:
            channels, width = architecture.shape[0], architecture.width
            net = registry.build(architecture.net, classes=architecture.outputs, channels=channels, width=width)
        model = architecture.defend(net, torch.rand(1, *architecture.shape))
    load_exactly(model, weights, folder / WEIGHTS, "give the one that was trained")
    trained_on = files.read_tensors(folder / TRAINED_ON)["digests"].clone() if (folder / TRAINED_ON).exists() else None
    config = files.read_json(folder / CONFIG)
    try:
        resize = Resize(**config["resize"]) if config.get("resize") else native_size(architecture.shape)
    except TypeError as error:
        raise InputError(f"`resize` in {folder / CONFIG} is not valid ({error}); restore the file") from None
    attach(model, config.get("classes"), resize, trained_on)
    return model.eval()
