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
from squall.evaluation.diagnosis import Diagnosis, spread_over
from squall.evaluation.efforts import Effort
from squall.evaluation.other_attacks import attack_repaired, attack_unmoved, check
from squall.evaluation.outcomes import EVIDENCE, Outcomes
from squall.evaluation.portfolio import run_portfolio
from squall.evaluation.progress import ProgressLog
from squall.evaluation.scoring import in_halves, predict
from squall.evaluation.search import Search
from squall.runtime.calling import Model, checked, device_and_dtype, isolated
from squall.runtime.memory import MicroBatches
from squall.runtime.seeding import seeded

PLAIN_PGD, PLAIN_DRAWS = PGD(steps=10), 8
KNOWN_SEED_SHARE = 4
EXAMPLES = 6
LEVELS = 255
ROUNDING_TOLERANCE = 1e-5


def task_of(model: nn.Module, chunk: Chunk, rows: slice, threat: Threat, targeted: bool) -> Task:
    """These rows of the chunk, on the model's device, against the model itself."""
    device, dtype = device_and_dtype(model, chunk.images)
    aims = chunk.targets if targeted and chunk.targets is not None else chunk.labels
    images, aims = chunk.images[rows].to(device, copy=True), aims[rows].to(device, copy=True)
    return Task(checked(model, dtype), images, aims, threat, targeted)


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
    micro_batches: MicroBatches

    @cached_property
    def fast(self) -> Model:
        return self.guarded(self.diagnosis.fast.build(self.model, self.example))

    def guarded(self, model: Model) -> Model:
        return isolated(model) if self.diagnosis.randomness == "frozen" else model

    def record(self, chunk: Chunk) -> dict[str, Tensor]:
        """All that is kept of a batch. Where memory is short it is examined in pieces, and joined again."""
        parts = self.micro_batches.map(partial(self.examine, chunk), len(chunk.images))
        outcomes = Outcomes.joined([{name: values.numpy() for name, values in part.items()} for part in parts]).arrays()
        rest = {name: torch.cat([part[name] for part in parts if name in part]) for name in parts[0].keys() - outcomes}
        return rest | {name: torch.from_numpy(values) for name, values in outcomes.items()}

    def examine(self, chunk: Chunk, rows: slice) -> dict[str, Tensor]:
        """The arrays of `Outcomes` for these rows, with their `adversarial` images and what else a report shows."""
        task = task_of(self.model, chunk, rows, self.threat, self.targeted)
        own = in_halves(task.model) if self.diagnosis.random else self.guarded(task.model)
        real = replace(task, model=own, random=self.diagnosis.random, max_batch=self.micro_batches.size)
        labels, place, draws = chunk.labels[rows], chunk.start + rows.start, self.effort.draws

        def score(name: str, points: Tensor, draws: int) -> tuple[Tensor, Tensor]:
            with seeded(self.seed, "score", name, place):
                return predict(real.model, points, labels, draws, real.random)

        record = {"labels": labels} | ({"targets": real.labels} if self.targeted else {})
        record["clean"], record["clean_top5"] = score("clean", real.images, self.effort.clean_draws)
        with seeded(self.seed, "attack", place):
            began = time.perf_counter()
            logits = real.answers(real.images, 1)[0]
            spread = float(logits.std(1).nan_to_num(0.0, 0.0).median())
            record["seconds"] = torch.tensor([time.perf_counter() - began])
            # Rounding to 8 bits would lift an image that has only just fallen.
            tolerance = max(self.diagnosis.fast.tolerance, spread / 4 if self.png else 0)
            search = Search(real, self.fast, self.diagnosis, self.effort, self.source, tolerance)
            log = ProgressLog(real, (real.margin(logits) <= 0).float())
            self.attack(search, log)
            if real.random:
                self.weigh_randomness(search, labels.to(real.labels.device))

        points = self.admitted(search.points, real.images)
        record["attacked"], record["attacked_top5"] = score("attacked", points, draws)
        record["plain"], _ = score("plain", self.admitted(search.plain, real.images), PLAIN_DRAWS)
        if self.effort.portfolio and real.random and not self.attacks:
            aimed = None if search.voted is None else self.admitted(search.voted, real.images)
            record["voted"] = record["attacked"] if aimed is None else score("voted", aimed, draws)[0]
        record |= {EVIDENCE + name: values for name, values in search.evidence.items()}
        record |= {"adversarial": points, "distance": self.threat.distance(points - real.images).float()}
        record["progress"] = log.curve()[None]
        if place == 0:
            record["example_rows"] = shown = examples(record)
            record["example_images"] = chunk.images[shown]
        return {name: values.cpu() for name, values in record.items()}

    def attack(self, search: Search, log: ProgressLog) -> None:
        """Run the audit's own attack, or else just the named ones, which the checks then judge but do not add to."""
        attacks, diagnosis, draws = self.attacks, self.diagnosis, self.effort.choice_draws
        if diagnosis.gradient != "missing":
            search.plain = PLAIN_PGD.run(replace(search.real, model=self.fast))
        task = replace(search.task if diagnosis.views else search.blind(search.task), on_reading=log)
        if diagnosis.positional:
            # Gust and the checks set images aside, which would move the others to rows with other answers.
            attacks = attacks or [APGD(min(self.effort.steps, 200) // 2, restarts=2, loss=losses.margin, stop=False)]
        if attacks:
            search.points = search.real.best([search.named(attack, task) for attack in attacks], draws)
        else:
            search.points = search.run(task) if diagnosis.views else task.images
            attack_unmoved(search)
            attack_repaired(search)
            search.points = search.selector.best([search.points, search.plain], draws)
        if not diagnosis.positional:
            check(search, own=not attacks)
        if self.effort.portfolio and not attacks:
            run_portfolio(search)

    def weigh_randomness(self, search: Search, labels: Tensor) -> None:
        if (noise_free := cost.without_randomness(self.model, search.real)) is not None:
            search.note("right without randomness", slice(None), noise_free == labels)
        if self.diagnosis.views:
            some = spread_over(search.real, -(-len(labels) // KNOWN_SEED_SHARE))
            if (known := cost.with_known_seed(some, self.diagnosis.views[0])) is not None:
                search.note("right with known seed", some.rows, known == labels[some.rows])

    def admitted(self, points: Tensor, images: Tensor) -> Tensor:
        """An attack's proposal, once it is known to keep to the threat, and in the form in which it will be saved."""
        within = points.shape == images.shape and bool(((points >= 0) & (points <= 1)).all())
        if (
            not within
            or (
                self.threat.distance(points - images) > self.threat.eps * (1 + ROUNDING_TOLERANCE) + ROUNDING_TOLERANCE
            ).any()
        ):
            raise ValueError(f"an attack left {self.threat} or the range [0, 1]; end it with threat.project")
        return eight_bit(points, images, self.threat) if self.png else points


def eight_bit(points: Tensor, images: Tensor, threat: Threat) -> Tensor:
    """`points` on the 256 levels of a PNG file, each rounded as near as the threat allows."""
    origin = (images * LEVELS).round()
    if (origin / LEVELS - images).abs().max() > ROUNDING_TOLERANCE:
        raise ValueError("PNG export needs 8-bit images, and these have finer values; round them, or do without it")
    offset, result = points * LEVELS - origin, origin / LEVELS
    for lift in (0.001, 0.1, 0.2, 0.3, 0.4, 0.5):
        rounded = (origin + offset.sign() * (offset.abs() + lift).floor()) / LEVELS
        fits = threat.distance(rounded - images) <= threat.eps * (1 + ROUNDING_TOLERANCE) + ROUNDING_TOLERANCE / 10
        result = torch.where(per_image(fits), rounded, result)
    return result


def examples(record: dict[str, Tensor]) -> Tensor:
    """The rows to show: mostly images that the attack turned, and two that held best."""
    before, after = ((record[name] == record["labels"][:, None]).float().mean(1) for name in ("clean", "attacked"))
    turned, held = (before - after).argsort(descending=True, stable=True), after.argsort(descending=True, stable=True)
    rows = dict.fromkeys(torch.cat([turned[: EXAMPLES - 2], held]).tolist())
    return torch.tensor(list(rows)[:EXAMPLES])
