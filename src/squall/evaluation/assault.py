"""The state of the attack on one batch, and its main thrust."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from squall.attacks import Attack, Gust
from squall.attacks.distance import LeastDistance
from squall.attacks.gust import Campaign
from squall.attacks.repair import repaired
from squall.attacks.task import Task, softened
from squall.evaluation.diagnosis import Diagnosis, View
from squall.evaluation.efforts import Effort
from squall.runtime.calling import Model

CHECK_DRAWS = 8
# However few images the model gets right, the attack has this share of its budget.
LEAST_SHARE = 0.5
# The attack wants this many times the draws at which the mean gradient is half signal.
WANTED_SIGNAL = 3
# An attack that leaves less accuracy than this cannot have been much too weak, whatever hindered it.
NOTHING_LEFT = 0.01


class Assault:
    """`judge` holds the user's own model. `twin` stands in for it in the attacks.

    `points` are the best images so far, `plain` those of plain PGD, `voted` those aimed at the vote or None,
    and `evidence` has a number an image under each name, NaN where that check did not look at the image.
    """

    def __init__(
        self, judge: Task, twin: Model, diagnosis: Diagnosis, effort: Effort, source: nn.Module | None, slack: float
    ) -> None:
        self.judge, self.twin, self.diagnosis, self.effort, self.source = judge, twin, diagnosis, effort, source
        self.task = self.viewed(replace(judge, slack=slack), next(iter(diagnosis.views), ()))
        self.slack, self.points, self.plain = slack, judge.images, judge.images
        # The twin's rounding is lost in a random model's own noise, and there many draws are needed.
        self.referee = self.blind(judge) if judge.random else judge
        self.voted: Tensor | None = None
        self.evidence: dict[str, Tensor] = {}

    def viewed(self, task: Task, view: View) -> Task:
        # Tapped logits are not the model's answer, so no lead in them shows that an image has fallen.
        return replace(task, model=repaired(self.twin, view), slack=torch.inf if "tap" in view else task.slack)

    def blind(self, task: Task) -> Task:
        """The task on the twin's real answers, with no gradient."""
        return replace(task, model=torch.no_grad()(lambda images: self.twin(images.detach())), slack=self.slack)

    def note(self, name: str, rows: Tensor | slice, values: Tensor | float) -> None:
        if name not in self.evidence:
            self.evidence[name] = self.judge.images.new_full((len(self.judge.images),), torch.nan).float()
        self.evidence[name][rows] = values.float() if isinstance(values, Tensor) else values

    def named(self, attack: Attack, task: Task) -> Tensor:
        if not isinstance(attack, LeastDistance):
            return attack.run(task)
        points, distance = attack.within(task)
        self.note("least distance", slice(None), distance.fmin(self.evidence.get("least distance", distance)))
        return points

    def campaign(self, task: Task) -> Tensor:
        """Gust, doubled in length for as long as it is unfinished and the effort allows."""
        effort, campaign = self.effort, Campaign(task, Gust(coherence=self.diagnosis.coherence))
        # Without draws to average, the other attacks of a portfolio make better use of the passes.
        spent = effort.steps // 8 if effort.portfolio and not task.random else effort.steps
        spent = int(spent * max(campaign.resisting, LEAST_SHARE))
        campaign.spend(spent)
        gain, extra = self.gain(campaign), torch.zeros_like(campaign.lead)
        while spent < effort.most_steps and self.unfinished(campaign, spent, gain):
            campaign.spend(more := min(spent, effort.most_steps - spent))
            gain, spent = self.gain(campaign), spent + more
            extra += gain
        for name, values in {"steps": campaign.steps, "last gain": gain, "extra gain": extra}.items():
            self.note(name, slice(None), values)
        self.note("budget", slice(None), spent)
        return campaign.points

    def unfinished(self, campaign: Campaign, spent: int, gain: Tensor) -> bool:
        """Whether the attack is still gaining or has not yet averaged out the noise, and has something left to take."""
        if gain.mean() <= self.effort.tolerance and spent * self.diagnosis.coherence >= WANTED_SIGNAL:
            return False
        return bool((self.referee.leads([campaign.points], CHECK_DRAWS) <= 0).float().mean() >= NOTHING_LEFT)

    def gain(self, campaign: Campaign) -> Tensor:
        """How much the campaign's last round added to each image's chance of success."""
        gain = torch.zeros_like(campaign.lead)
        rows = (campaign.points != campaign.earlier).flatten(1).any(1).nonzero()[:, 0]
        if len(rows) and campaign.rounds > 1 and len(campaign.open):
            leads = self.task.take(rows).leads([campaign.earlier[rows], campaign.points[rows]], CHECK_DRAWS // 2)
            gain[rows] = softened(leads).sigmoid().mean(1).diff(dim=0)[0].to(gain.dtype)
        return gain

    def standing(self, sure: float = 0.0) -> Tensor:
        """The rows of the images that have not fallen, by `sure` deviations of their lead or more."""
        leads = self.referee.leads([self.points], CHECK_DRAWS // 2)[0]
        lead, spread = Campaign.summary(leads)
        return (lead <= sure * spread.clamp_min(spread.median())).nonzero()[:, 0]

    def improve(self, rows: Tensor, *candidates: Tensor) -> None:
        """Keep what the candidates for these rows do better."""
        draws = max(self.effort.choice_draws, 2 * CHECK_DRAWS)
        best = self.judge.take(rows).best([self.points[rows], *candidates], draws)
        self.points = self.points.index_copy(0, rows, best)
