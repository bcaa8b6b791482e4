"""BaRT's learned surrogates: a small network for each transform, whose gradient stands in for the transform's own."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from squall.core.errors import InputError
from squall.runtime import files, seeding
from squall.runtime.fast import has_fast_bfloat16
from squall.runtime.files import CONFIG, WEIGHTS
from squall.transforms import Params, Transform
from squall.transforms.ops import upload

WIDTHS = (16, 22, 32, 45, 64)


class Surrogate(nn.Module):
    """Imitates one transform: from `(N, C, H, W)` images and `(N, features)` parameters, all in [0, 1], to images.

    Every layer sees the image, two planes of coordinates and a constant plane for each parameter.
    """

    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        self.features = features
        given = channels + 2 + features
        self.hidden = nn.ModuleList(
            _block(given + before, width, 5) for before, width in zip((0, *WIDTHS), WIDTHS, strict=False)
        )
        self.last = _block(given + WIDTHS[-1], channels, 3)
        # It starts as the identity, which is nearer to most transforms than short training gets from a random start.
        weight = nn.init.zeros_(self.last.get_parameter("0.weight"))
        nn.init.eye_(weight[:, WIDTHS[-1] : WIDTHS[-1] + channels, 1, 1])

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        n, _, height, width = images.shape
        axes = [
            torch.arange(length, dtype=images.dtype, device=images.device) * (2 / length) - 1
            for length in (height, width)
        ]
        coordinates = torch.stack(torch.meshgrid(axes, indexing="ij")).expand(n, -1, -1, -1)
        given = torch.cat([images, coordinates, features[:, :, None, None].expand(-1, -1, height, width)], 1)
        # An imitation is far rougher than bfloat16's rounding.
        half = has_fast_bfloat16(images.device)
        state = given = given.to(torch.bfloat16 if half else given.dtype, memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=half):
            for block in self.hidden:
                state = torch.cat([block(state), given], 1)
            return self.last(state).to(images.dtype).clamp(max=1)


def _block(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding="same", bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


@dataclass
class Surrogates:
    """Trained surrogates by the name of their transform.

    This is no module: the networks are the attacker's tool, and stay out of a model's parameters, state and modes.
    """

    channels: int
    nets: dict[str, Surrogate]

    def save(self, folder: Path, training: Mapping[str, Any]) -> None:
        """Write the weights, and a config that also records how they were trained."""
        tensors = {f"{name}/{key}": value for name, net in self.nets.items() for key, value in net.state_dict().items()}
        files.write_tensors(folder / WEIGHTS, tensors)
        features = {name: net.features for name, net in self.nets.items()}
        files.write_json(folder / CONFIG, {"channels": self.channels, "surrogates": features, "training": training})

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """The surrogates that `train_surrogates` wrote to `folder`, frozen and in eval mode."""
        config = files.read_json(Path(folder) / CONFIG)
        if "surrogates" not in config:
            raise InputError(f"surrogates={str(folder)!r} holds something else; give a folder from train_surrogates")
        tensors = files.read_tensors(Path(folder) / WEIGHTS)
        with seeding.preserved(), torch.inference_mode(False):
            nets = {name: Surrogate(config["channels"], features) for name, features in config["surrogates"].items()}
        for name, net in nets.items():
            try:
                net.load_state_dict({key: tensors[f"{name}/{key}"] for key in net.state_dict()})
            except (KeyError, RuntimeError):
                raise InputError(f"{WEIGHTS} in {folder} does not match its config for {name!r}; train again") from None
            net.eval().requires_grad_(False)
        return cls(config["channels"], nets)

    def require(self, transforms: Iterable[Transform]) -> None:
        """Refuse transforms that have no surrogate here."""
        missing = [t.name for t in transforms if t.name not in self.nets and t.suits(self.channels)]
        if missing:
            raise InputError(f"surrogates has no network for {', '.join(missing)}; train those too, or exclude them")

    def pull_back(self, transform: Transform, images: Tensor, params: Params) -> Callable[[Tensor], Tensor]:
        """The surrogate's backward pass at these images. The network runs only then, so no activations are kept."""
        n, channels, height, width = images.shape
        if channels != self.channels:
            raise InputError(
                f"surrogates are for {self.channels}-channel images, not {channels}; train on images like these"
            )

        def through_surrogate(grad: Tensor) -> Tensor:
            net = self.nets[transform.name].to(images.device, torch.float32)
            with torch.enable_grad():
                source = images.detach().float().requires_grad_()
                imitation = net(source, upload(transform.features(params, n, (height, width)), source))
            return torch.autograd.grad(imitation, source, grad.to(imitation.dtype))[0].to(grad.dtype)

        return through_surrogate
