"""Before the first batch: finding the inner classifiers, diagnosing the model, and building its substitutes."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import nn

from squall.attacks.task import Task
from squall.core.goals import Goal
from squall.core.threats import Linf, Threat
from squall.data import Batches
from squall.evaluation.diagnosis import PROBE_BATCH, PROBE_IMAGES, diagnose, substitute
from squall.evaluation.efforts import EFFORTS
from squall.evaluation.inner import MeanLogits, inner_classifiers
from squall.evaluation.setup import Baseline, Setup, Substitute
from squall.results.diagnosis import Diagnosis, Gradient
from squall.results.settings import Settings
from squall.runtime.calling import UserModel, user_model
from squall.runtime.memory import MicroBatches
from squall.runtime.planner import plan_attack
from squall.runtime.seeding import seeded


class Preparation:
    """`probe` is the task on a few images, and `passes` the size of the job. `stack` holds models for the audit.

    The probe is taken `size` images at a time.
    """

    def __init__(
        self, model: UserModel, probe: Task, settings: Settings, passes: int, size: int, stack: ExitStack
    ) -> None:
        self.model, self.probe, self.settings, self.passes = model, probe, settings, passes
        self.effort = EFFORTS[settings["effort"]]
        self.micro_batches = MicroBatches(size)

        def find(rows: slice) -> list[nn.Module]:
            with seeded(settings["seed"], "inner classifiers"):
                return list(inner_classifiers(model, split(probe, rows.stop)[0], settings["reject"]))

        found = self.micro_batches.next(find, 0, PROBE_BATCH)[0] if settings["repair"] else []
        # The most accurate one is the baseline. Transfer attacks take them all.
        chosen = [found[0], MeanLogits(found)] if len(found) > 1 else found
        self.inner = [stack.enter_context(user_model(each, probe.images[:2])) for each in chosen]

    def diagnose(self, train_mode: bool, seen: int | None) -> Diagnosis:
        exact = bool(self.settings["attacks"]) or self.effort.exact
        inner, repair = self.inner[-1] if self.inner else None, self.settings["repair"]

        def look(rows: slice) -> Diagnosis:
            with seeded(self.settings["seed"], "diagnosis"):
                return diagnose(self.model, inner, split(self.probe, rows.stop), self.passes, repair, exact)

        return replace(self.micro_batches.next(look, 0, PROBE_BATCH)[0], train_mode=train_mode, seen=seen)

    def setup(self, diagnosis: Diagnosis, source: nn.Module | None) -> Setup:
        images, copies = self.probe.images, []
        for model in self.inner:
            fast = plan_attack(model, images, self.passes, exact=self.effort.exact)
            copies.append(Substitute(Gradient(inner=True), fast.build(model, images), model.random, fast.tolerance))
        # No margin in the inner classifier shows that the defence misclassifies an image too.
        inner = replace(copies[-1], tolerance=torch.inf) if copies else None
        return Setup(
            settings=self.settings,
            budget=self.effort.budget,
            diagnosis=diagnosis,
            model=self.model,
            fast=substitute(self.model, Gradient(fast=diagnosis.fast), images),
            substitutes=[
                replace(inner, gradient=each) if each.inner and inner else substitute(self.model, each, images)
                for each in diagnosis.gradients
            ],
            inner=inner,
            baseline=Baseline(self.inner[0], copies[0]) if copies else None,
            source=source,
        )


def probe_task(model: UserModel, batches: Batches, count: int, threat: Threat, goal: Goal) -> Task:
    """The task on a few images from all over the data."""
    wanted = {place * count // min(count, PROBE_IMAGES) for place in range(min(count, PROBE_IMAGES))}
    chunks = list(batches.chunks(1, skip=lambda place: place not in wanted))
    aims = [chunk.labels if goal.of_labels or chunk.targets is None else chunk.targets for chunk in chunks]
    images, labels = (torch.cat(parts).to(model.device) for parts in ([chunk.images for chunk in chunks], aims))
    # A radius of zero has no room for a finite difference.
    return Task(model, images, labels, threat if threat.eps else Linf(1 / 255), goal, model.random)


def split(task: Task, size: int) -> list[Task]:
    """The task in parts of at most `size` images, each from all over it."""
    count, parts = len(task.images), -(-len(task.images) // size)
    return [task.take(torch.arange(first, count, parts, device=task.images.device)) for first in range(parts)]
