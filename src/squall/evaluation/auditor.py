"""One batch from start to finish: attack it, check the attacker's work, and score it on draws of its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from squall import losses
from squall.attacks import APGD, PGD, Attack
from squall.attacks.task import Task
from squall.core.threats import Threat, per_image
from squall.data import Chunk
from squall.evaluation import cost
from squall.evaluation.assault import Assault
from squall.evaluation.challengers import check, insist, unstick
from squall.evaluation.diagnosis import Diagnosis, spread_over
from squall.evaluation.efforts import Effort
from squall.evaluation.outcomes import EVIDENCE, Outcomes
from squall.evaluation.portfolio import run_portfolio
from squall.evaluation.progress import Trail
from squall.evaluation.scoring import in_halves, tally
from squall.runtime.calling import Model, caller, home, isolated
from squall.runtime.memory import Pieces
from squall.runtime.seeding import seeded

PLAIN_PGD, PLAIN_DRAWS = PGD(steps=10), 8
KNOWN_SEED_SHARE = 4
EXAMPLES = 6
LEVELS = 255
DUST = 1e-5


def task_of(model: nn.Module, chunk: Chunk, rows: slice, threat: Threat, targeted: bool) -> Task:
    """These rows of the chunk, on the model's device, against the model itself."""
    device, dtype = home(model, chunk.images)
    aims = chunk.targets if targeted and chunk.targets is not None else chunk.labels
    images, aims = chunk.images[rows].to(device, copy=True), aims[rows].to(device, copy=True)
    return Task(caller(model, dtype), images, aims, threat, targeted)


@dataclass(frozen=True)
class Auditor:
    """All that is the same for every batch of an audit."""

    model: nn.Module
    example: Tensor
    threat: Threat
    effort: Effort
    seed: int
    diagnosis: Diagnosis
    attacks: Sequence[Attack]
    source: nn.Module | None
    targeted: bool
    png: bool
    pieces: Pieces

    @cached_property
    def twin(self) -> Model:
        return self.guarded(self.diagnosis.twin.build(self.model, self.example))

    def guarded(self, model: Model) -> Model:
        return isolated(model) if self.diagnosis.randomness == "frozen" else model

    def record(self, chunk: Chunk) -> dict[str, Tensor]:
        """All that is kept of a batch. Where memory is short it is examined in pieces, and joined again."""
        parts = self.pieces.map(partial(self.examine, chunk), len(chunk.images))
        outcomes = Outcomes.joined([{name: values.numpy() for name, values in part.items()} for part in parts]).arrays()
        rest = {name: torch.cat([part[name] for part in parts if name in part]) for name in parts[0].keys() - outcomes}
        return rest | {name: torch.from_numpy(values) for name, values in outcomes.items()}

    def examine(self, chunk: Chunk, rows: slice) -> dict[str, Tensor]:
        """The arrays of `Outcomes` for these rows, with their `adversarial` images and what else a report shows."""
        task = task_of(self.model, chunk, rows, self.threat, self.targeted)
        own = in_halves(task.model) if self.diagnosis.random else self.guarded(task.model)
        judge = replace(task, model=own, random=self.diagnosis.random, room=self.pieces.size)
        labels, place, draws = chunk.labels[rows], chunk.start + rows.start, self.effort.draws

        def score(name: str, points: Tensor, draws: int) -> tuple[Tensor, Tensor]:
            with seeded(self.seed, "score", name, place):
                return tally(judge.model, points, labels, draws, judge.random)

        record = {"labels": labels} | ({"targets": judge.labels} if self.targeted else {})
        record["clean"], record["clean_top5"] = score("clean", judge.images, self.effort.clean_draws)
        with seeded(self.seed, "attack", place):
            began = time.perf_counter()
            logits = judge.answers(judge.images, 1)[0]
            spread = float(logits.std(1).nan_to_num(0.0, 0.0).median())
            record["seconds"] = torch.tensor([time.perf_counter() - began])
            # Rounding to 8 bits would lift an image that has only just fallen.
            slack = max(self.diagnosis.twin.slack, spread / 4 if self.png else 0)
            assault = Assault(judge, self.twin, self.diagnosis, self.effort, self.source, slack)
            trail = Trail(judge, (judge.lead(logits) <= 0).float())
            self.attack(assault, trail)
            if judge.random:
                self.weigh_randomness(assault, labels.to(judge.labels.device))

        points = self.admitted(assault.points, judge.images)
        record["attacked"], record["attacked_top5"] = score("attacked", points, draws)
        record["plain"], _ = score("plain", self.admitted(assault.plain, judge.images), PLAIN_DRAWS)
        if self.effort.portfolio and judge.random and not self.attacks:
            aimed = None if assault.voted is None else self.admitted(assault.voted, judge.images)
            record["voted"] = record["attacked"] if aimed is None else score("voted", aimed, draws)[0]
        record |= {EVIDENCE + name: values for name, values in assault.evidence.items()}
        record |= {"adversarial": points, "distance": self.threat.distance(points - judge.images).float()}
        record["progress"] = trail.curve()[None]
        if place == 0:
            record["example_rows"] = shown = examples(record)
            record["example_images"] = chunk.images[shown]
        return {name: values.cpu() for name, values in record.items()}

    def attack(self, assault: Assault, trail: Trail) -> None:
        """Run the audit's own attack, or else just the named ones, which the checks then judge but do not add to."""
        attacks, diagnosis, draws = self.attacks, self.diagnosis, self.effort.choice_draws
        if diagnosis.gradient != "missing":
            assault.plain = PLAIN_PGD.run(replace(assault.judge, model=self.twin))
        task = replace(assault.task if diagnosis.views else assault.blind(assault.task), observer=trail)
        if diagnosis.positional:
            # Gust and the checks set images aside, which would move the others to rows with other answers.
            attacks = attacks or [APGD(min(self.effort.steps, 200) // 2, restarts=2, loss=losses.margin, stop=False)]
        if attacks:
            assault.points = assault.judge.best([assault.named(attack, task) for attack in attacks], draws)
        else:
            assault.points = assault.campaign(task) if diagnosis.views else task.images
            unstick(assault)
            insist(assault)
            assault.points = assault.referee.best([assault.points, assault.plain], draws)
        if not diagnosis.positional:
            check(assault, own=not attacks)
        if self.effort.portfolio and not attacks:
            run_portfolio(assault)

    def weigh_randomness(self, assault: Assault, labels: Tensor) -> None:
        if (calm := cost.without_randomness(self.model, assault.judge)) is not None:
            assault.note("right without randomness", slice(None), calm == labels)
        if self.diagnosis.views:
            some = spread_over(assault.judge, -(-len(labels) // KNOWN_SEED_SHARE))
            if (known := cost.with_known_seed(some, self.diagnosis.views[0])) is not None:
                assault.note("right with known seed", some.rows, known == labels[some.rows])

    def admitted(self, points: Tensor, images: Tensor) -> Tensor:
        """An attack's proposal, once it is known to keep to the threat, and in the form in which it will be saved."""
        within = points.shape == images.shape and bool(((points >= 0) & (points <= 1)).all())
        if not within or (self.threat.distance(points - images) > self.threat.eps * (1 + DUST) + DUST).any():
            raise ValueError(f"an attack left {self.threat} or the range [0, 1]; end it with threat.project")
        return eight_bit(points, images, self.threat) if self.png else points


def eight_bit(points: Tensor, images: Tensor, threat: Threat) -> Tensor:
    """`points` on the 256 levels of a PNG file, each rounded as near as the threat allows."""
    origin = (images * LEVELS).round()
    if (origin / LEVELS - images).abs().max() > DUST:
        raise ValueError("PNG export needs 8-bit images, and these have finer values; round them, or do without it")
    offset, result = points * LEVELS - origin, origin / LEVELS
    for lift in (0.001, 0.1, 0.2, 0.3, 0.4, 0.5):
        rounded = (origin + offset.sign() * (offset.abs() + lift).floor()) / LEVELS
        fits = threat.distance(rounded - images) <= threat.eps * (1 + DUST) + DUST / 10
        result = torch.where(per_image(fits), rounded, result)
    return result


def examples(record: dict[str, Tensor]) -> Tensor:
    """The rows to show: mostly images that the attack turned, and two that held best."""
    before, after = ((record[name] == record["labels"][:, None]).float().mean(1) for name in ("clean", "attacked"))
    turned, held = (before - after).argsort(descending=True, stable=True), after.argsort(descending=True, stable=True)
    rows = dict.fromkeys(torch.cat([turned[: EXAMPLES - 2], held]).tolist())
    return torch.tensor(list(rows)[:EXAMPLES])
