"""The state of the attack on one batch, and its main thrust."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from squall.attacks import Attack, Gust
from squall.attacks.distance import LeastDistance
from squall.attacks.gust import GustRun
from squall.attacks.repair import repaired
from squall.attacks.task import Task, softened
from squall.evaluation.diagnosis import Diagnosis, Repairs
from squall.evaluation.efforts import Effort
from squall.runtime.calling import Model

CHECK_DRAWS = 8
# However few images the model gets right, the attack has this share of its budget.
LEAST_SHARE = 0.5
# The attack wants this many times the draws at which the mean gradient is half signal.
WANTED_SIGNAL = 3
# An attack that leaves less accuracy than this cannot have been much too weak, whatever hindered it.
NOTHING_LEFT = 0.01


class Search:
    """`real` holds the user's own model. `fast` stands in for it in the attacks.

    `points` are the best images so far, `plain` those of plain PGD, `voted` those aimed at the vote or None,
    and `evidence` has a number an image under each name, NaN where that check did not look at the image.
    """

    def __init__(
        self, real: Task, fast: Model, diagnosis: Diagnosis, effort: Effort, source: nn.Module | None, tolerance: float
    ) -> None:
        self.real, self.fast, self.diagnosis, self.effort, self.source = real, fast, diagnosis, effort, source
        self.task = self.viewed(replace(real, tolerance=tolerance), next(iter(diagnosis.views), ()))
        self.tolerance, self.points, self.plain = tolerance, real.images, real.images
        # The twin's rounding is lost in a random model's own noise, and there many draws are needed.
        self.selector = self.blind(real) if real.random else real
        self.voted: Tensor | None = None
        self.evidence: dict[str, Tensor] = {}

    def viewed(self, task: Task, view: Repairs) -> Task:
        # Tapped logits are not the model's answer, so no lead in them shows that an image has fallen.
        return replace(task, model=repaired(self.fast, view), tolerance=torch.inf if "tap" in view else task.tolerance)

    def blind(self, task: Task) -> Task:
        """The task on the twin's real answers, with no gradient."""
        return replace(task, model=torch.no_grad()(lambda images: self.fast(images.detach())), tolerance=self.tolerance)

    def note(self, name: str, rows: Tensor | slice, values: Tensor | float) -> None:
        if name not in self.evidence:
            self.evidence[name] = self.real.images.new_full((len(self.real.images),), torch.nan).float()
        self.evidence[name][rows] = values.float() if isinstance(values, Tensor) else values

    def named(self, attack: Attack, task: Task) -> Tensor:
        if not isinstance(attack, LeastDistance):
            return attack.run(task)
        points, distance = attack.within(task)
        self.note("least distance", slice(None), distance.fmin(self.evidence.get("least distance", distance)))
        return points

    def run(self, task: Task) -> Tensor:
        """Gust, doubled in length for as long as it is unfinished and the effort allows."""
        effort, run = self.effort, GustRun(task, Gust(coherence=self.diagnosis.coherence))
        # Without draws to average, the other attacks of a portfolio make better use of the passes.
        spent = effort.steps // 8 if effort.portfolio and not task.random else effort.steps
        spent = int(spent * max(run.resisting, LEAST_SHARE))
        run.spend(spent)
        gain, extra = self.gain(run), torch.zeros_like(run.margin)
        while spent < effort.most_steps and self.unfinished(run, spent, gain):
            run.spend(more := min(spent, effort.most_steps - spent))
            gain, spent = self.gain(run), spent + more
            extra += gain
        for name, values in {"steps": run.steps, "last gain": gain, "extra gain": extra}.items():
            self.note(name, slice(None), values)
        self.note("budget", slice(None), spent)
        return run.points

    def unfinished(self, run: GustRun, spent: int, gain: Tensor) -> bool:
        """Whether the attack is still gaining or has not yet averaged out the noise, and has something left to take."""
        if gain.mean() <= self.effort.tolerance and spent * self.diagnosis.coherence >= WANTED_SIGNAL:
            return False
        return bool((self.selector.margins([run.points], CHECK_DRAWS) <= 0).float().mean() >= NOTHING_LEFT)

    def gain(self, run: GustRun) -> Tensor:
        """How much the campaign's last round added to each image's chance of success."""
        gain = torch.zeros_like(run.margin)
        rows = (run.points != run.earlier).flatten(1).any(1).nonzero()[:, 0]
        if len(rows) and run.rounds > 1 and len(run.open):
            margins = self.task.take(rows).margins([run.earlier[rows], run.points[rows]], CHECK_DRAWS // 2)
            gain[rows] = softened(margins).sigmoid().mean(1).diff(dim=0)[0].to(gain.dtype)
        return gain

    def remaining(self, sure: float = 0.0) -> Tensor:
        """The rows of the images that have not fallen, by `sure` deviations of their lead or more."""
        margins = self.selector.margins([self.points], CHECK_DRAWS // 2)[0]
        margin, spread = GustRun.summary(margins)
        return (margin <= sure * spread.clamp_min(spread.median())).nonzero()[:, 0]

    def improve(self, rows: Tensor, *candidates: Tensor) -> None:
        """Keep what the candidates for these rows do better."""
        draws = max(self.effort.choice_draws, 2 * CHECK_DRAWS)
        best = self.real.take(rows).best([self.points[rows], *candidates], draws)
        self.points = self.points.index_copy(0, rows, best)
