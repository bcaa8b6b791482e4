"""What training minimises. Each objective is a small piece on the one loop, and combines with any defence."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from squall.attacks.gradients import Backprop
from squall.attacks.loop import ascend
from squall.attacks.rules import Steepest
from squall.core import threats
from squall.core.threats import per_image
from squall.losses import Loss, cross_entropy, log_mean_softmax, pick, soft_margin, without_label
from squall.models.checkpoints import undefended
from squall.nets.attacker import Attacker
from squall.training.learner import Learner
from squall.training.loader import Batch
from squall.training.recipe import Recipe


def divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(softmax(reference) ‖ softmax(logits)) for each image. Gradients flow through both."""
    return F.kl_div(logits.log_softmax(1), reference.log_softmax(1), reduction="none", log_target=True).sum(1)


class Objective(nn.Module):
    """From a batch to a scalar loss. Its buffers and submodules are saved with the run.

    `count` is the number of images in the data and `channels` their depth. A buffer of the objective itself has a row
    an image, and one that needs an optimiser of its own keeps it in `optimizers`.
    """

    def __init__(self, recipe: Recipe, learner: Learner, count: int, channels: int) -> None:
        super().__init__()
        self.recipe, self.learner = recipe, learner
        self.threat = threats.named(recipe.norm, recipe.eps)
        self.optimizers: list[torch.optim.Optimizer] = []
        self.progress = 0.0  # the share of the run that is done
        self.prepare(count, channels)

    def prepare(self, count: int, channels: int) -> None:
        """Create whatever the objective remembers."""

    def after_step(self, batch: Batch) -> None:
        """Called once the classifier has stepped on `batch`."""

    def truth(self, batch: Batch) -> Tensor:
        """The classes that validation counts as right."""
        return batch.labels

    def attack(
        self,
        images: Tensor,
        labels: Tensor,
        loss: Loss = cross_entropy,
        *,
        eps: Tensor | None = None,
        step_size: Tensor | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """The recipe's PGD, with noise on and BatchNorm on its stored statistics. Tensors give each image its own."""
        threat = self.threat if eps is None else replace(self.threat, eps=eps)
        rule = Steepest(self.recipe.stride if step_size is None else step_size)
        with self.learner.frozen():
            source = Backprop(self.learner, loss, self.recipe.draws)
            return ascend(source, rule, threat, images, labels, steps=self.recipe.steps, start=start)

    def eval_logits(self, images: Tensor) -> Tensor:
        """The logits that an attacker would see."""
        with self.learner.frozen(), torch.no_grad():
            return self.learner(images)

    def near_start(self, images: Tensor) -> Tensor:
        """A start just off the images, where a divergence has a gradient."""
        return self.threat.project(images + 0.001 * torch.randn_like(images), images)


class Clean(Objective):
    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.learner(batch.images), batch.labels)


class Adversarial(Objective):
    """Cross-entropy under PGD (Madry et al.)."""

    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.learner(self.attack(batch.images, batch.labels)), batch.labels)


class Half(Objective):
    """Half clean and half adversarial cross-entropy, the loss of PNI and CNI."""

    def forward(self, batch: Batch) -> Tensor:
        both = batch.images, self.attack(batch.images, batch.labels)
        clean, attacked = (F.cross_entropy(self.learner(images), batch.labels) for images in both)
        return (clean + attacked) / 2


class Trades(Objective):
    """Clean cross-entropy plus `beta` times the divergence that an attack can cause (Zhang et al.)."""

    def forward(self, batch: Batch) -> Tensor:
        # The attack carries the clean logits where it would carry labels.
        attacked = self.attack(
            batch.images, self.eval_logits(batch.images), divergence, start=self.near_start(batch.images)
        )
        clean = self.learner(batch.images)
        drift = divergence(self.learner(attacked), clean)
        return (cross_entropy(clean, batch.labels) + self.recipe.beta * drift).mean()


class Mart(Objective):
    """Boosted adversarial cross-entropy, plus a divergence that weighs doubtful images more (Wang et al.)."""

    def forward(self, batch: Batch) -> Tensor:
        images, labels, _ = batch
        attacked = self.learner(self.attack(images, labels, start=self.near_start(images)))
        clean = self.learner(images)
        boosted = cross_entropy(attacked, labels) - (1.0001 - without_label(attacked.softmax(1), labels).amax(1)).log()
        doubt = 1 - pick(clean.softmax(1), labels)
        return (boosted + self.recipe.beta * divergence(attacked, clean) * doubt).mean()


class Mma(Objective):
    """Max-margin training (Ding et al.): cross-entropy where each image's attack meets the decision boundary."""

    BISECTIONS = 10
    radii: Tensor

    def prepare(self, count: int, channels: int) -> None:
        self.max_eps = self.recipe.max_eps or 4 * self.recipe.eps
        self.floor = min(self.threat.least_radius, self.max_eps)
        self.register_buffer("radii", torch.full((count,), self.floor))

    def forward(self, batch: Batch) -> Tensor:
        images, labels, places = batch
        right = soft_margin(self.eval_logits(images), labels) < 0
        eps = self.radii[places].clamp_min(self.floor)
        offset = self.attack(images, labels, soft_margin, eps=eps, step_size=2.5 * eps / self.recipe.steps) - images
        direction = offset / per_image(self.threat.distance(offset).clamp_min(1e-12))
        margins = self.boundary(images, labels, direction)
        self.radii[places] = torch.where(right, margins, self.radii[places])
        # Masks in place of indexing keep every shape fixed, so that a GPU never waits.
        near = right & (margins < self.max_eps)
        clean = cross_entropy(self.learner(images), labels)
        attacked = cross_entropy(self.learner((images + per_image(margins * near) * direction).clamp(0, 1)), labels)
        return (clean + 2 * (clean * ~right + attacked * near)).mean() / 3

    def boundary(self, images: Tensor, labels: Tensor, direction: Tensor) -> Tensor:
        """How far along `direction` each image's soft margin reaches zero."""
        low = images.new_zeros(len(images))
        high = low + 1.05 * self.max_eps
        for _ in range(self.BISECTIONS):
            middle = (low + high) / 2
            right = soft_margin(self.eval_logits((images + per_image(middle) * direction).clamp(0, 1)), labels) < 0
            low, high = torch.where(right, middle, low), torch.where(right, high, middle)
        return high


class Iaat(Objective):
    """Instance-adaptive training (Balaji et al.): each image's radius drifts to the largest that it withstands."""

    SMOOTHING = 0.1
    radii: Tensor

    def prepare(self, count: int, channels: int) -> None:
        self.gamma = self.recipe.gamma or self.recipe.eps * 1.9 / 8
        self.register_buffer("radii", torch.full((count,), self.recipe.eps))

    def forward(self, batch: Batch) -> Tensor:
        images, labels, places = batch
        right = self.eval_logits(images).argmax(1) == labels
        eps = self.radii[places]
        if self.progress < self.recipe.fixed_eps_until:
            eps = eps * right
        else:
            wanted = torch.where(self.withstands(batch, eps), eps, (eps - self.gamma).clamp_min(0))
            wanted = torch.where(self.withstands(batch, eps + self.gamma), eps + self.gamma, wanted)
            self.radii[places] = eps = eps.lerp(wanted * right, self.SMOOTHING)
        return F.cross_entropy(self.learner(self.attack_at(batch, eps)), labels)

    def attack_at(self, batch: Batch, eps: Tensor) -> Tensor:
        return self.attack(batch.images, batch.labels, eps=eps, step_size=(eps / 5).clamp_min(self.recipe.stride))

    def withstands(self, batch: Batch, eps: Tensor) -> Tensor:
        return self.eval_logits(self.attack_at(batch, eps)).argmax(1) == batch.labels


class L2l(Objective):
    """Cross-entropy under an attacker network, which then steps the other way (Jiang et al.). `steps` are its calls."""

    def prepare(self, count: int, channels: int) -> None:
        self.attacker = Attacker(channels, self.recipe.attacker_width).to(self.learner.device)
        self.optimizers = [torch.optim.Adam(self.attacker.parameters(), 1e-3, weight_decay=self.recipe.weight_decay)]

    def forward(self, batch: Batch) -> Tensor:
        self.attacker.eval()
        with self.learner.frozen(), torch.no_grad():
            attacked = self.perturb(batch.images, batch.labels)
        return F.cross_entropy(self.learner(attacked), batch.labels)

    def after_step(self, batch: Batch) -> None:
        def gain(part: Batch) -> Tensor:
            return -F.cross_entropy(self.learner(self.perturb(part.images, part.labels)), part.labels)

        self.attacker.train()
        with self.learner.frozen():
            self.learner.descend(gain, batch, self.optimizers[0])

    def perturb(self, images: Tensor, labels: Tensor) -> Tensor:
        points = images
        for _ in range(self.recipe.steps):
            gradient = Backprop(self.learner, cross_entropy, self.recipe.draws)(points, labels).gradient
            points = self.threat.project(points + self.recipe.eps * self.attacker(points, gradient), images)
        return points


class Fast(Objective):
    """FGSM from a random start, in train mode throughout (Wong et al.). It takes one step of 1.25 radii by default."""

    def forward(self, batch: Batch) -> Tensor:
        source = Backprop(self.learner, cross_entropy, self.recipe.draws)
        rule = Steepest(self.recipe.step_size or 1.25 * self.recipe.eps)
        attacked = ascend(source, rule, self.threat, batch.images, batch.labels, steps=1)
        return F.cross_entropy(self.learner(attacked), batch.labels)


class NoisyFgsm(Objective):
    """N-FGSM (de Jorge et al.): one step of a radius from a random start within two, and no projection."""

    START_RADII = 2

    def forward(self, batch: Batch) -> Tensor:
        images, labels, _ = batch
        noise, step = self.START_RADII * self.recipe.eps, self.recipe.step_size or self.recipe.eps
        # As a tensor, since a radius that the user gives may not exceed the range of the pixels, and these may.
        near, reach = (replace(self.threat, eps=images.new_full((len(images),), eps)) for eps in (noise, noise + step))
        with self.learner.frozen():
            source = Backprop(self.learner, cross_entropy, self.recipe.draws)
            attacked = ascend(source, Steepest(step), reach, images, labels, steps=1, start=near.start(images))
        return F.cross_entropy(self.learner(attacked), labels)


class AdvRT(Objective):
    """Cross-entropy of the mean softmax over `draws` draws, under PGD on the same loss (Sitawarin et al.)."""

    def forward(self, batch: Batch) -> Tensor:
        with self.learner.frozen():
            source, rule = Backprop(self.pooled, cross_entropy), Steepest(self.recipe.stride)
            attacked = ascend(source, rule, self.threat, batch.images, batch.labels, steps=self.recipe.steps)
        return F.nll_loss(self.pooled(attacked), batch.labels)

    def pooled(self, images: Tensor) -> Tensor:
        return log_mean_softmax(torch.stack([self.learner(images) for _ in range(self.recipe.draws)]))


class Adapt(Objective):
    """Without labels: the defended model learns to answer as the plain network did before training."""

    def prepare(self, count: int, channels: int) -> None:
        self.teacher = undefended(self.learner.model).eval().requires_grad_(False)

    def forward(self, batch: Batch) -> Tensor:
        return divergence(self.learner(batch.images), self.teacher_logits(batch.images)).mean()

    def truth(self, batch: Batch) -> Tensor:
        return self.teacher_logits(batch.images).argmax(1)

    def teacher_logits(self, images: Tensor) -> Tensor:
        return self.learner.run(self.teacher, images)


OBJECTIVES: dict[str, type[Objective]] = {
    "clean": Clean,
    "pgd": Adversarial,
    "half": Half,
    "trades": Trades,
    "mart": Mart,
    "mma": Mma,
    "iaat": Iaat,
    "l2l": L2l,
    "fast": Fast,
    "nfgsm": NoisyFgsm,
    "advrt": AdvRT,
    "adapt": Adapt,
}
