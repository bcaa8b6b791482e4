"""What an audit does to one batch: attack and score it, check a sample of it, and follow up what the checks found."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from squall.attacks import PGD, Attack, Gust
from squall.attacks.distance import LeastDistance
from squall.attacks.gradients import without_gradient
from squall.attacks.task import Task, select
from squall.core.goals import Goal, WrongAccepted
from squall.core.threats import Threat, per_image
from squall.data import Chunk
from squall.evaluation import cost, evidence
from squall.evaluation.checks import Check
from squall.evaluation.checks.candidates import CANDIDATES
from squall.evaluation.checks.other_attack import OtherAttack
from squall.evaluation.efforts import EFFORTS, Effort
from squall.evaluation.records import IMAGES, Record, as_lines
from squall.evaluation.rounding import eight_bit
from squall.evaluation.scoring import in_halves, predict
from squall.evaluation.search import Best, Search
from squall.evaluation.setup import Setup
from squall.results.outcomes import EVIDENCE, LEAST_DISTANCE, WITH_KNOWN_SEED, WITHOUT_RANDOMNESS
from squall.runtime.calling import Counting
from squall.runtime.seeding import seeded

ATTACK_LOG = "log/attacks"
MARGINS = ("margin", "deviation", "clean_margin")
# What a paper that takes no care would run, and enough draws to show how far off that is.
PLAIN_PGD, PLAIN_DRAWS = PGD(steps=10), 8
# The margin that an image must have, as a share of the logits' deviation: so that another shape of batch, or rounding
# to 8 bits for a PNG file, does not make it right again.
LEAST_MARGIN, LEAST_PNG_MARGIN = 1e-4, 0.25
# Where the defence's own gradient is true, the baseline gets this many steps for each image that is left. It is also
# offered the defence's adversarial images, which have had a full attack.
BASELINE_STEPS = 40
# To an attacker who wants a wrong class accepted, that is worth this many abstentions.
WRONG_OVER_REJECTED = 4


@dataclass(frozen=True)
class Auditor:
    """Each method takes some `rows` of a chunk, and is seeded by their position.

    Attributes:
        attacks: The named attacks, if the figure is theirs.
        checks: Those that apply. Without any, and with named attacks, the audit's own attacks do not run.
        candidates: The user's own adversarial images, for all the data.
    """

    setup: Setup
    threat: Threat
    goal: Goal
    attacks: Sequence[Attack]
    checks: Sequence[Check[Any]]
    candidates: Tensor | None

    @property
    def seed(self) -> int:
        return self.setup.settings["seed"]

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.setup.settings["effort"]]

    def attack(self, chunk: Chunk, rows: slice) -> Record:
        """The first pass, which gives every figure."""
        task, place, budget = self.task(chunk, rows), chunk.start + rows.start, self.setup.budget
        labels = chunk.labels[rows].cpu()
        record = {"labels": labels, "sampled": torch.zeros(len(labels), dtype=torch.bool)}
        record |= {ATTACK_LOG: as_lines(()), evidence.NOT_RUN: as_lines(())}
        record |= {} if self.goal.of_labels else {"targets": task.labels}
        began = time.perf_counter()
        record["clean"], record["clean_top5"] = self.score(
            task, task.images, labels, "clean", place, budget.clean_draws
        )
        calls = budget.clean_draws if task.random else 2
        record["seconds"] = torch.tensor([(time.perf_counter() - began) / calls])

        with seeded(self.seed, "attack", place):
            search = Search(self.setup, task)
            named = self.named_attacks(task, place, record) if self.attacks else None
            plain, baseline = self.own_attacks(search, place, named)
            for check in self.checks:
                if not check.sampled:
                    evidence.measure(check, partial(check.measure, search), search.all_rows, record)
            if task.random:
                self.weigh_randomness(search, labels, record)
            if named is not None:
                self.log(named, record)
                self.score_attacked(self.as_saved(named.best.points, task), task, place, record)
            self.finish(search, place, record)

        record["plain"], _ = self.score(task, self.as_saved(plain, task), labels, "plain", place, PLAIN_DRAWS)
        if self.setup.baseline is not None and baseline is not None:
            inner = replace(task, model=self.setup.baseline.model, random=self.setup.baseline.model.random)
            record["baseline_clean"], _ = self.score(inner, task.images, labels, "clean", place, budget.clean_draws)
            record["baseline"], _ = self.score(inner, baseline, labels, "baseline", place, budget.clean_draws)
        if search.for_vote is not None and named is None:
            record["voted"], _ = self.score(
                task, self.as_saved(search.for_vote, task), labels, "voted", place, budget.draws
            )
        record |= {"progress": (named or search).progress.curve()[None], "first margin": search.best.margin}
        return {name: values.cpu() for name, values in record.items()}

    def check(self, chunk: Chunk, rows: slice, record: Record, sampled: Tensor) -> Record:
        """The second pass: the checks that take a sample."""
        place = chunk.start + rows.start
        record["sampled"] = sampled[place : place + len(record["labels"])]
        with seeded(self.seed, "check", place):
            search = self.resumed(chunk, rows, record)
            left = search.remaining()
            chosen = left[record["sampled"].to(left.device)[left]]
            for check in self.checks:
                if check.sampled:
                    evidence.measure(check, partial(check.measure, search), chosen, record)
            self.finish(search, place, record)
        return {name: values.cpu() for name, values in record.items()}

    def follow_up(self, chunk: Chunk, rows: slice, record: Record, checks: Sequence[OtherAttack]) -> Record:
        """The third pass, if an attack won its trial: it gets all the images that are left."""
        place = chunk.start + rows.start
        with seeded(self.seed, "follow-up", place):
            search = self.resumed(chunk, rows, record)
            for check in checks:
                evidence.measure(check, partial(check.follow_up, search), search.remaining(), record)
            self.finish(search, place, record)
        return {name: values.cpu() for name, values in record.items()}

    @property
    def runs_own(self) -> bool:
        return bool(self.checks) or not self.attacks

    def task(self, chunk: Chunk, rows: slice) -> Task:
        """These rows on the user's own model."""
        model, diagnosis = self.setup.model, self.setup.diagnosis
        aims = chunk.labels if self.goal.of_labels or chunk.targets is None else chunk.targets
        images, aims = (each[rows].to(model.device, copy=True) for each in (chunk.images, aims))
        whole_batch = diagnosis.positional or diagnosis.batch_dependent
        call = in_halves(model) if model.random and not whole_batch else model
        # The other images of the batch will change too, so where they matter no margin is safe.
        share = (
            torch.inf if diagnosis.batch_dependent else LEAST_PNG_MARGIN if self.setup.settings["png"] else LEAST_MARGIN
        )
        tolerance = share * max(diagnosis.spread, 1e-30)
        return Task(call, images, aims, self.threat, self.goal, model.random, tolerance, whole_batch, len(images))

    def named_attacks(self, task: Task, place: int, record: Record) -> Search:
        search = Search(self.setup, task, keep_clean=False)
        on = next(iter(self.setup.substitutes), self.setup.fast)

        def run(attack: Attack, task: Task) -> Tensor:
            task = replace(task, model=task.model if self.setup.substitutes else without_gradient(task.model))
            if not isinstance(attack, LeastDistance):
                return attack.run(replace(task, on_reading=search.progress))
            points, distance = attack.within(task)
            record[EVIDENCE + LEAST_DISTANCE] = distance.fmin(record.get(EVIDENCE + LEAST_DISTANCE, distance)).float()
            return points

        for attack in self.attacks:
            name, budget = f"{type(attack).__name__}, as named", f"{attack.passes} passes"
            search.attack(name, budget, partial(run, attack), on, search.all_rows)
        self.offer_candidates(search, place)
        return search

    def own_attacks(self, search: Search, place: int, named: Search | None) -> tuple[Tensor, Tensor | None]:
        """Run the effort's stages, and let all else compete. Returns plain PGD's images, and the baseline's."""
        setup, task = self.setup, search.real
        for stage in self.effort.stages if self.runs_own else ():
            stage(search)
        plain = task.images
        if setup.diagnosis.gradient != "missing":
            passes = len(plain) * PLAIN_PGD.steps
            plain = PLAIN_PGD.run(replace(search.task(setup.fast), tolerance=0.0))
            search.offer_left("Plain PGD", plain, budget=f"{PLAIN_PGD.steps} steps", passes=passes)
        baseline = self.attack_baseline(search) if self.runs_own else None
        self.offer_candidates(search, place)
        if named is not None:
            search.offer_left("The named attacks' images", named.best.points)
        return plain, baseline

    def attack_baseline(self, search: Search) -> Tensor | None:
        """Adversarial images for the classifier inside the defence. Each of the two is offered the other's."""
        if self.setup.baseline is None:
            return None
        model, fast = self.setup.baseline.model, self.setup.baseline.fast
        task = replace(search.task(fast), model=(calls := Counting(fast.call)), tolerance=fast.tolerance)
        rows, steps = search.all_rows, self.setup.budget.other_steps
        if self.setup.diagnosis.own_is_sound and not self.effort.exact:
            # The attack then serves the baseline alone, so it can skip the images that the defence's have settled.
            rows = (
                rows if fast.random else (task.margins([search.best.points], 1)[0, 0] <= task.tolerance).nonzero()[:, 0]
            )
            steps = min(steps, BASELINE_STEPS)
        found = Gust(steps).run(task.take(rows)) if len(rows) else task.images[:0]
        left = torch.isin(rows, search.remaining())
        notes: dict[str, Any] = {"budget": f"{steps} steps", "passes": calls.images, "gradient": fast.gradient}
        search.offer("Gust on the baseline", found[left], rows[left], **notes)
        candidates = [search.best.points.index_copy(0, rows, found), search.best.points]
        return replace(task, model=model).best(candidates, self.setup.budget.choice_draws)

    def offer_candidates(self, search: Search, place: int) -> None:
        if self.candidates is not None:
            images = search.real.images
            found = self.candidates[place : place + len(images)].to(images)
            allowed = per_image(self.threat.contains(found, images))
            search.offer_left(CANDIDATES, found.where(allowed, self.threat.project(found, images)))

    def weigh_randomness(self, search: Search, labels: Tensor, record: Record) -> None:
        found = {
            WITHOUT_RANDOMNESS: cost.without_randomness(self.setup.model, search.real.images, self.goal),
            WITH_KNOWN_SEED: cost.with_known_seed(search) if self.runs_own else None,
        }
        record |= {EVIDENCE + name: (each.cpu() == labels).float() for name, each in found.items() if each is not None}

    def resumed(self, chunk: Chunk, rows: slice, record: Record) -> Search:
        task = self.task(chunk, rows)
        stored = [record.get("search/points", record[IMAGES]), *(record[f"search/{name}"] for name in MARGINS)]
        return Search(self.setup, task, Best(*(each.to(task.images.device) for each in stored)))

    def finish(self, search: Search, place: int, record: Record) -> None:
        """Keep the state of the search, and score its images if they are new."""
        self.log(search, record)
        record |= {f"search/{name}": getattr(search.best, name) for name in MARGINS}
        if not self.runs_own or ("plain" in record and not any(offer.run.improved for offer in search.offers)):
            return
        points = self.or_rejected(search, record) if isinstance(self.goal, WrongAccepted) else search.best.points
        points = self.as_saved(points, search.real)
        if self.attacks or self.setup.settings["png"] or isinstance(self.goal, WrongAccepted):
            record["search/points"] = search.best.points
        if self.attacks:
            record["own"], _ = self.score(
                search.real, points, record["labels"], "attacked", place, self.setup.budget.draws
            )
        else:
            self.score_attacked(points, search.real, place, record)

    def or_rejected(self, search: Search, record: Record) -> Tensor:
        """The best images, but where no wrong class is accepted, ones that at least make the model abstain."""
        points, rows = search.best.points, search.remaining()
        if not len(rows):
            return points
        other = Search(self.setup, replace(search.real, goal=Goal(among=self.goal.among)))
        other.offer_left("The images aimed at a wrong class", points)
        for stage in self.effort.stages:
            stage(other)
        self.log(other, record, ", content with abstention")
        real, candidates, worth = search.real.take(rows), [points[rows], other.best.points[rows]], []
        for answers in real.paired(candidates, self.setup.budget.choice_draws):
            classes = self.goal.answer(answers)
            rejected = classes == self.setup.settings["reject"]
            worth.append((rejected + WRONG_OVER_REJECTED * (~rejected & (classes != real.labels))).float().mean(0))
        return points.index_copy(0, rows, select(candidates, torch.stack(worth)))

    def log(self, search: Search, record: Record, suffix: str = "") -> None:
        runs = (replace(offer.run, name=offer.run.name + suffix) for offer in search.offers)
        record[ATTACK_LOG] = torch.cat([record[ATTACK_LOG], as_lines(map(asdict, runs))])

    def score_attacked(self, points: Tensor, task: Task, place: int, record: Record) -> None:
        """Score these adversarial images, or in a later pass those of them that are new."""
        labels, draws, names = record["labels"], self.setup.budget.draws, ("attacked", "attacked_top5")
        if IMAGES not in record or task.whole_batch:
            record |= zip(names, self.score(task, points, labels, "attacked", place, draws), strict=True)
        elif len(new := (points.cpu() != record[IMAGES]).flatten(1).any(1).nonzero()[:, 0]):
            for name, scores in zip(
                names, self.score(task, points[new], labels[new], "new", place, draws), strict=True
            ):
                record[name] = record[name].index_copy(0, new, scores)
        record |= {IMAGES: points, "distance": self.threat.distance(points - task.images).float()}

    def score(
        self, task: Task, points: Tensor, labels: Tensor, name: str, place: int, draws: int
    ) -> tuple[Tensor, Tensor]:
        with seeded(self.seed, "score", name, place):
            return predict(task.model, points, labels, draws, task.random, self.goal)

    def as_saved(self, points: Tensor, task: Task) -> Tensor:
        return eight_bit(points, task.images, self.threat) if self.setup.settings["png"] else points
