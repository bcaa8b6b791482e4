"""Models whose robustness is known exactly."""

import torch
from torch import nn

from squall import losses


class Wrapped(nn.Module):
    """A module from a function. `parts` are registered as its children."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval()

    def forward(self, images):
        return self.function(images)


def linear(classes=2, shape=(1, 6, 5), count=40, seed=0):
    """A linear model, images that keep clear of 0 and 1, and the model's own answers as labels."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Linear(torch.Size(shape).numel(), classes)
    with torch.no_grad():
        layer.weight.normal_(generator=generator)
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer).eval()
    images = 0.3 + 0.4 * torch.rand(count, *shape, generator=generator)
    return model, images, model(images).argmax(1)


def noisy(model, sigma=0.05):
    return Wrapped(lambda x: model(x + sigma * torch.randn_like(x)), model)


@torch.no_grad()
def best_margin(model, images, labels, threat):
    """The greatest margin of a linear model in the ball: each rival gains the dual norm of its weights' difference."""
    weight, logits = model[1].weight, model(images)
    reach = (weight[None] - weight[labels][:, None]).norm(1 if threat.norm == "linf" else 2, dim=2)
    return losses.margin(logits + threat.eps * reach, labels)


def inside(adversarial, images, threat):
    in_range = adversarial.min() >= 0 and adversarial.max() <= 1
    return (
        adversarial.shape == images.shape
        and in_range
        and threat.distance(adversarial - images).max() <= threat.eps + 1e-5
    )


def coin_model(chance, shared=False):
    """Ignores its input, and says class 0 with this chance: for each image, or once for the whole batch."""

    def answer(images):
        right = (torch.rand(1 if shared else len(images)) < chance).expand(len(images))
        return torch.stack([right, ~right], 1) * 4.0 - 1

    return Wrapped(answer)


def names(result):
    return {finding.name for finding in result.findings}


def exact_accuracy(model, images, labels, threat):
    """The true robust accuracy of a linear model."""
    return int((best_margin(model, images, labels, threat) < 0).sum()) / len(images)
