"""The attack on one batch: the main attack, the checks on whether it failed, and more effort where they call for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from squall import losses
from squall.attacks import APGD, DDN, PGD, SPSA, AggMo, Attack, Gust, Square, Transfer
from squall.attacks.distance import ANYWHERE, LeastDistance
from squall.attacks.gradients import Backprop
from squall.attacks.gust import SURE, Campaign
from squall.attacks.repair import jittered, repaired
from squall.attacks.rules import Momentum
from squall.attacks.task import Task, select, softened
from squall.borrowing import Model
from squall.evaluation.diagnosis import Diagnosis, View
from squall.evaluation.efforts import Effort
from squall.memory import batch_size
from squall.seeding import fresh_seed, seeded
from squall.threats import L2

PLAIN_PGD = PGD(steps=10)
CHECK_STEPS, CHECK_QUERIES, CHECK_DRAWS = 20, 64, 8
CHECKED_SHARE = 16
# However few images the model gets right, the attack has this share of its budget.
LEAST_SHARE = 0.5
# The attack wants this many times the draws at which the mean gradient is half signal.
WANTED_SIGNAL = 3

Challenger = Callable[[Task, bool], Tensor]
"""Another attack on a task: in brief as a check, or in earnest."""


class Assault:
    """`judge` holds the user's own model. `twin` stands in for it in the attacks.

    After `run`: `points` are the chosen images, `plain` those of plain PGD, `voted` those aimed at the vote or None,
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

    def run(self, attacks: Sequence[Attack], observer: Callable[..., None]) -> None:
        """Run the audit's own attack, or else just `attacks`, which the checks then judge but do not add to."""
        if self.diagnosis.gradient != "missing":
            self.plain = PLAIN_PGD.run(replace(self.judge, model=self.twin))
        watched = replace(self.task if self.diagnosis.views else self.blind(self.task), observer=observer)
        if self.diagnosis.positional:
            # Gust and the checks set images aside, which would move the others to rows with other answers.
            attacks = attacks or [APGD(min(self.effort.steps, 200) // 2, restarts=2, loss=losses.margin)]
        if attacks:
            self.points = self.judge.best([self.named(attack, watched) for attack in attacks], self.effort.choice_draws)
        else:
            self.points = self.campaign(watched) if self.diagnosis.views else self.judge.images
            self.unstick()
            self.points = self.referee.best([self.points, self.plain], self.effort.choice_draws)
        if not self.diagnosis.positional:
            self.check(own=not attacks)
        if self.effort.portfolio and not attacks:
            self.portfolio()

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
        """Gust, for longer where the gradient is noisy, and again while its last round still gains."""
        effort, campaign = self.effort, Campaign(task, Gust(coherence=self.diagnosis.coherence))
        # Without draws to average, the other attacks of a portfolio make better use of the passes.
        spent = effort.steps // 8 if effort.portfolio and not task.random else effort.steps
        spent = int(spent * max(campaign.resisting, LEAST_SHARE))
        spent = min(max(spent, int(WANTED_SIGNAL / self.diagnosis.coherence)), effort.most_steps)
        campaign.spend(spent)
        gain, extra = self.gain(campaign), torch.zeros_like(campaign.lead)
        while gain.mean() > effort.tolerance and 2 * spent <= effort.most_steps:
            campaign.spend(spent)
            gain, spent = self.gain(campaign), 2 * spent
            extra += gain
        for name, values in {"steps": campaign.steps, "last gain": gain, "extra gain": extra}.items():
            self.note(name, slice(None), values)
        self.note("budget", slice(None), spent)
        return campaign.points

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
        self.points = self.points.index_copy(
            0, rows, self.judge.take(rows).best([self.points[rows], *candidates], draws)
        )

    def unstick(self) -> None:
        """Hand the images that no gradient moved to the other attacks."""
        stuck = (self.points == self.judge.images).flatten(1).all(1) & (self.judge.threat.eps > 0)
        rows = self.standing(SURE) if stuck.any() else stuck.nonzero()[:, 0]
        rows = rows[stuck[rows]]
        self.note("stuck", slice(None), 0.0)
        if len(rows):
            self.note("stuck", rows, 1.0)
            task = self.task.take(rows)
            self.improve(rows, *(challenger(task, True) for challenger in self.challengers(own=True).values()))

    def black_box(self, task: Task, earnest: bool) -> Tensor:
        task, queries = self.blind(task), self.effort.queries if earnest else CHECK_QUERIES
        if not (task.random and earnest):
            return Square(queries).run(task)
        # A comparison of two noisy answers says little, so half of the queries go to an attack that averages them.
        spsa = SPSA(max(queries // 64, 1), pairs=16, delta=0.02)
        return task.best([Square(queries // 2).run(task), spsa.run(task)], 2 * CHECK_DRAWS)

    def gust(self, task: Task, earnest: bool) -> Tensor:
        return Gust(
            min(2 * self.effort.steps, 200) if earnest else CHECK_STEPS, coherence=self.diagnosis.coherence
        ).run(task)

    def smoothed(self, task: Task, earnest: bool) -> Tensor:
        pixel = float(task.threat.eps * task.threat.direction(torch.ones_like(task.images[:1])).max())
        return self.gust(replace(task, model=jittered(task.model, pixel / 2), random=True), earnest)

    def challengers(self, own: bool) -> dict[str, Challenger]:
        """The attacks that should not beat a gradient that is right."""

        def through(view: View) -> Challenger:
            return lambda task, earnest: self.gust(self.viewed(task, view), earnest)

        found: dict[str, Challenger] = {"black box": self.black_box}
        if self.diagnosis.views:
            found["smoothed gradient"] = self.smoothed
        for view in self.diagnosis.views[own:]:
            found[f"{' + '.join(view) or 'own'} gradient"] = through(view)
        if (source := self.source) is not None:
            found["transfer"] = lambda task, earnest: Transfer(100 if earnest else CHECK_STEPS, source=source).run(task)
        return found

    def check(self, own: bool) -> None:
        """Let other attacks try a sample of the images that stand, and follow up any that does clearly better."""
        standing = self.standing()
        count = max(1, batch_size(self.judge.images) // CHECKED_SHARE)
        rows = standing[torch.randperm(len(standing))[:count].to(standing.device)]
        if not len(rows) or not self.judge.threat.eps or (own and not self.diagnosis.views):
            return
        task, points, challengers = self.task.take(rows), self.points[rows], self.challengers(own)
        tries = [challenger(task, False) for challenger in challengers.values()]
        before, ours, *theirs = self.judge.take(rows).leads([task.images, points, *tries], CHECK_DRAWS)
        if self.diagnosis.views and not task.targeted:
            endless = replace(task, threat=ANYWHERE)
            self.note("unbounded", rows, (endless.leads([Gust(CHECK_STEPS).run(endless)], 4)[0] <= 0).float().mean(0))
        if own:
            self.compare_gains(rows, task, points)
        for (name, challenger), lead in zip(challengers.items(), theirs, strict=True):
            ahead, spread = Campaign.summary(lead - ours)
            wins = ahead > 0.2 * (ours - before).mean(0).abs() + 2 * spread / len(lead) ** 0.5 + self.slack
            self.note(f"beaten by {name}", rows, wins)
            if own and self.effort.escalates and wins.float().mean() >= 0.5 and len(left := self.standing(SURE)):
                self.improve(left, challenger(self.task.take(left), True))

    def compare_gains(self, rows: Tensor, task: Task, points: Tensor, stations: int = 4) -> None:
        """A true gradient, summed along the way from the images to `points`, predicts how much the lead has grown."""
        seed, offset = fresh_seed(), points - task.images
        source = Backprop(task.model, task.aim(losses.margin), CHECK_DRAWS // 2 if task.random else 1)

        def read(share: float) -> tuple[Tensor, Tensor]:
            with seeded(seed):
                reading = source(task.images + share * offset, task.labels)
            return reading.loss, (reading.gradient * offset).sum((1, 2, 3))

        slopes = [read((station + 0.5) / stations)[1] for station in range(stations)]
        gains = torch.stack([torch.stack(slopes).mean(0), read(1)[0] - read(0)[0]])
        predicted, actual = gains.where(gains.isfinite().all(0), torch.nan)
        self.note("predicted gain", rows, predicted)
        self.note("actual gain", rows, actual)

    def portfolio(self) -> None:
        """Every other attack, on the images that are still open. Each image keeps its best."""
        if not self.diagnosis.views or not len(rows := self.standing(SURE)):
            return
        task = self.task.take(rows)
        draws = 4 if task.random else 1
        tries = [APGD(100, draws).run(task), APGD(50, draws, restarts=2, loss=losses.dlr).run(task)]
        tries += [challenger(task, True) for name, challenger in self.challengers(True).items() if name != "black box"]
        tries += [DDN(100, draws).run(task)] if isinstance(task.threat, L2) else []
        tries.append(Square(500 if task.random else 1500).run(self.blind(task)))
        if task.random:
            tries += [self.at_retries(task, self.points[rows]), AggMo(150, draws, reach=1 / 8).run(task)]
        self.improve(rows, *tries)
        if task.random:  # AggMo climbs the mean logits, so it is the attack on the vote
            self.voted = self.points.index_copy(0, rows, self.best_for_vote(rows, [self.points[rows], tries[-1]]))

    def at_retries(self, task: Task, start: Tensor) -> Tensor:
        """One mistake is enough for an attacker who retries, so weigh each draw by how near it comes to one."""
        lead, spread = Campaign.summary(task.leads([start], 4 * CHECK_DRAWS)[0])

        def tail(logits: Tensor, labels: Tensor) -> Tensor:
            return ((task.lead(logits, labels) - lead) / spread.clamp_min(1e-20) - 2).sigmoid()

        return task.ascend(Backprop(task.model, tail), Momentum(0.98, reach=0.25), 200, start)

    def best_for_vote(self, rows: Tensor, candidates: list[Tensor]) -> Tensor:
        judge, seed, leads = self.judge.take(rows), fresh_seed(), []
        for points in candidates:
            with seeded(seed):
                answers = judge.answers(points, self.effort.choice_draws)
            leads.append(judge.lead((answers == answers.amax(2, keepdim=True)).float().mean(0)))
        return select(candidates, torch.stack(leads))
