"""Learned Gaussian noise in weights or activations: coloured (CNI; Zheltonozhskii et al., 2020) or white (PNI)."""

import copy
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.conv import _ConvNd

from squall.core.errors import InputError
from squall.core.validation import as_images, at_least, at_most, one_of
from squall.runtime.entropy import ForkSafeLock, gaussian_like

PLACES = ("weights", "activations", "both")
LAYERS = (_ConvNd, nn.Linear, nn.MultiheadAttention)
WEIGHTS = ("weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# Where the two parts of the noise start, as multiples of the tensor's standard deviation.
WHITE_START = 0.25
COLOUR_START = 0.05
# Each column of V gets a gradient as large as the weights' own. At the weights' learning rate the noise therefore
# outgrows them within a few steps, and nothing is learned. Storing V over this gain slows it by the gain's square.
GAIN = 0.25
# V takes the weights' memory once for each rank. The paper goes up to a few dozen.
MOST_RANK = 1024


def spread(rows: Tensor) -> Tensor:
    """The standard deviation of each row, `(rows, 1)`, detached. Two plain passes outrun `Tensor.std` on the CPU."""
    rows = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
    return torch.linalg.vector_norm(rows - rows.mean(1, keepdim=True), dim=1, keepdim=True) / rows.shape[1] ** 0.5


class Gaussian(nn.Module):
    """Noise of covariance Λ + VVᵀ for tensors shaped like `example`, of N numbers.

    √Λ is `diagonal`, `(N,)` or one number, times the standard deviation of the tensor that gets the noise. Vᵀ is
    `GAIN` times `factor`, `(rank, N)`, which is None at rank 0.
    """

    def __init__(self, example: Tensor, rank: int, per_layer: bool) -> None:
        super().__init__()
        self.shape, self.numbers = tuple(example.shape), example.numel()
        row = example.detach().reshape(1, -1)
        self.diagonal = nn.Parameter(row.new_full((1 if per_layer else row.numel(),), WHITE_START))
        directions = row.new_empty(rank, row.numel()).normal_()
        self.factor = nn.Parameter(directions.mul_(COLOUR_START * spread(row) / rank**0.5 / GAIN)) if rank else None
        self.last_spread: Tensor
        self.register_buffer("last_spread", spread(row).squeeze())

    def forward(self, tensors: Tensor) -> Tensor:
        """`tensors`, `(draws, *shape)`, each with a fresh draw added."""
        # In the parameters' type, so that mixed precision sees the draws that full precision would.
        rows = tensors.detach().reshape(tensors.shape[0], self.numbers).to(self.diagonal.dtype)
        scale = spread(rows)
        if self.training:
            self.last_spread.copy_(scale.mean())
        noise = gaussian_like(rows).mul_(scale) * self.diagonal
        if self.factor is not None:
            mixture = gaussian_like(rows.new_empty(rows.shape[0], len(self.factor)))
            noise.addmm_(mixture, self.factor, alpha=GAIN)  # in place, so autocast does not convert V on each call
        return tensors + noise.view(tensors.shape).to(tensors.dtype)

    def size(self) -> float:
        """The noise's root mean square, over the standard deviation that its tensor last had in training."""
        return math.hypot(*self.parts())

    @torch.no_grad()
    def parts(self) -> tuple[float, float]:
        """The `size` of the white part, and that of the coloured part."""
        white = float(self.diagonal.square().mean().sqrt())
        if self.factor is None or not self.last_spread > 0:
            return white, 0.0
        return white, float((GAIN * self.factor / self.last_spread).square().sum(0).mean().sqrt())

    @torch.no_grad()
    def inherit(self, earlier: "Gaussian") -> None:
        """Start from what the noise of the same tensor has learned, as far as this one has room for it."""
        if earlier.shape != self.shape:
            return
        fits = len(earlier.diagonal) <= len(self.diagonal)
        self.diagonal.copy_(earlier.diagonal if fits else earlier.diagonal.square().mean().sqrt())
        if self.factor is not None and earlier.factor is not None:
            rank = min(len(self.factor), len(earlier.factor))
            self.factor[:rank] = earlier.factor[:rank]

    def extra_repr(self) -> str:
        return f"shape={self.shape}, rank={0 if self.factor is None else len(self.factor)}"


class OutputNoise(nn.Module):
    """A forward hook that adds a draw to each image's output. A reused layer has a noise for each shape it gives."""

    def __init__(self, layer: str, axis: int, examples: Sequence[Tensor], rank: int, per_layer: bool) -> None:
        super().__init__()
        self.layer, self.axis = layer, axis
        distinct = {example.shape: example for example in examples}
        self.by_shape = nn.ModuleList(Gaussian(example, rank, per_layer) for example in distinct.values())

    def forward(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):  # attention also returns its map
            return (self.forward(layer, inputs, output[0]), *output[1:])
        images = output.movedim(self.axis, 0)
        for noise in self.by_shape:
            if noise.shape == images.shape[1:]:
                return noise(images).movedim(0, self.axis)
        raise InputError(
            f"activation noise is tied to the training resolution: layer {self.layer!r} gave shape"
            f" {tuple(images.shape[1:])}, and its noise has {self.by_shape[0].shape}; resize the images to that"
            " resolution, or put the noise into the weights"
        )


class Noisy(nn.Module):
    """`net` with noise on every call, in eval mode too. Weights get one draw a call, activations one an image.

    The noisy weights are swapped into `net` for the length of a call, so calls from several threads take turns.
    """

    def __init__(self, net: nn.Module, weights: dict[str, Gaussian], outputs: Sequence[OutputNoise]) -> None:
        super().__init__()
        self.net, self.lock = net, ForkSafeLock()
        self.names = list(weights)
        self.weights = nn.ModuleList(weights.values())
        self.outputs = nn.ModuleList(outputs)
        self.hooks = [net.get_submodule(noise.layer).register_forward_hook(noise) for noise in outputs]
        for part in (self.weights, self.outputs):
            part.train(net.training)
        self.training = net.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.names or torch.compiler.is_compiling():
            return self.with_drawn_weights(args, kwargs)
        with self.lock():
            return self.with_drawn_weights(args, kwargs)

    def with_drawn_weights(self, args: Any, kwargs: Any) -> Any:
        drawn = {
            name: noise(self.net.get_parameter(name).unsqueeze(0)).squeeze(0)
            for name, noise in zip(self.names, self.weights, strict=True)
        }
        return functional_call(self.net, drawn, args, kwargs)

    def without_noise(self) -> nn.Module:
        """A copy of the network as it is now, with the noise switched off."""
        plain = copy.deepcopy(self)
        for hook in plain.hooks:
            hook.remove()
        return plain.net

    def noises(self) -> dict[str, Gaussian]:
        """Each noise, under the name of the weight or the output that gets it."""
        found: dict[str, Any] = dict(zip(self.names, self.weights, strict=True))
        for hook in cast(Sequence[OutputNoise], self.outputs):
            for index, noise in enumerate(hook.by_shape):
                found[f"{hook.layer}.output{index or ''}".lstrip(".")] = noise
        return found


def inject_noise(
    net: nn.Module, rank: int = 5, into: str = "weights", *, example: Tensor | None = None, per_layer: bool = False
) -> Noisy:
    """A copy of `net` with learnable noise of covariance Λ + VVᵀ in each convolution, linear and attention layer.

    `rank` counts the columns of V, which start small and random; 0 gives white noise. `into` is "weights",
    "activations" or "both". Activations need `example`, images `(N, C, H, W)` in [0, 1], for their sizes. `per_layer`
    learns one number a layer for Λ, as the PNI paper does, in place of one an element.
    """
    at_least(0, rank=rank)
    at_most(MOST_RANK, rank=rank)
    one_of(PLACES, into=into)
    if not isinstance(net, nn.Module) or not any(isinstance(layer, LAYERS) for layer in net.modules()):
        raise InputError(f"net ({type(net).__name__}) must be an nn.Module that holds a convolution or a linear layer")
    if any(isinstance(layer, Noisy) for layer in net.modules()):
        raise InputError("net already has injected noise; pass the plain network, or ask for no further noise")
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise InputError("net has lazy layers of unknown size; call it once on a batch before adding noise")
    names = [] if into == "activations" else weight_names(net)
    net = copy.deepcopy(net)
    weights = {name: Gaussian(net.get_parameter(name), rank, per_layer) for name in names}
    if into == "weights":
        return Noisy(net, weights, [])
    if example is None:
        raise InputError(f"into={into!r} needs the size of each layer's output; pass example=images[:1]")
    return Noisy(net, weights, output_noises(net, example, rank, per_layer))


def noises_in(model: nn.Module) -> dict[str, Gaussian]:
    """The injected noises anywhere in `model`, by name."""
    return {name: noise for part in model.modules() if isinstance(part, Noisy) for name, noise in part.noises().items()}


def weight_names(net: nn.Module) -> list[str]:
    """The weights that get noise. One that several layers share is named once, and so gets one draw."""
    names: dict[Tensor, str] = {}
    for path, layer in net.named_modules():
        for name in WEIGHTS if isinstance(layer, LAYERS) else ():
            weight = getattr(layer, name, None)
            if isinstance(weight, nn.Parameter):
                names.setdefault(weight, f"{path}.{name}".lstrip("."))
            elif weight is not None:
                raise InputError(
                    f"the {name} of layer {path!r} is computed on each call, as under weight or spectral"
                    " normalisation; remove the parametrization, or use into='activations'"
                )
    return list(names.values())


def output_noises(net: nn.Module, example: Tensor, rank: int, per_layer: bool) -> list[OutputNoise]:
    """A noise for each layer whose output grows with the batch, along whichever axis that is."""
    if not isinstance(example, Tensor) or example.ndim < 2 or len(example) == 0:
        raise InputError("example must be a batch of the net's inputs, such as images[:1]")
    image = (as_images(example) if example.dtype == torch.uint8 else example)[:1].to(next(net.parameters()))
    two, three = (layer_outputs(net, torch.cat([image] * count)) for count in (2, 3))
    noises = []
    for layer, outputs in two.items():
        grown = [axis for axis, size in enumerate(outputs[0].shape) if size != three[layer][0].shape[axis]]
        if grown:
            examples = [output.select(grown[0], 0).to(image.dtype) for output in outputs]
            noises.append(OutputNoise(layer, grown[0], examples, rank, per_layer))
    return noises


@torch.no_grad()
def layer_outputs(net: nn.Module, images: Tensor) -> dict[str, list[Tensor]]:
    """What each layer gives, call by call. A throwaway copy takes the hooks and any change of statistics."""
    probe = copy.deepcopy(net).eval()
    names: dict[nn.Module, str] = {layer: name for name, layer in probe.named_modules() if isinstance(layer, LAYERS)}
    outputs: dict[str, list[Tensor]] = {}

    def record(layer: nn.Module, inputs: Any, output: Any) -> None:
        outputs.setdefault(names[layer], []).append((output[0] if isinstance(output, tuple) else output).clone())

    for layer in names:
        layer.register_forward_hook(record)
    try:
        probe(images)
    except RuntimeError as error:
        raise InputError(f"net cannot take an example of shape {(1, *images.shape[1:])}: {error}") from error
    return outputs
