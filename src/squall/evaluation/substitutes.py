"""Finding the ways to a gradient that an expert would try, and ranking them by how true each one is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from squall.attacks.repairs import REPAIRS, repaired
from squall.attacks.repairs.first_layer import first_layer_inputs
from squall.attacks.repairs.outputs import ONE_AT_A_TIME, TAP
from squall.attacks.task import Task
from squall.core.errors import error_words
from squall.evaluation.checks.finite_differences import DIRECTIONS, SOUND, Differences, correlations
from squall.results.diagnosis import OWN, Gradient
from squall.runtime.calling import Model, attempt
from squall.runtime.seeding import fresh_seed, seeded

Repairs = tuple[str, ...]
# These change what the logits are, or which draw an image meets. So finite differences are taken through them.
OUTER = (TAP.name, ONE_AT_A_TIME.name)
# Two gradients are one if their predictions agree this well on every image. An attack could not tell them apart.
SAME = 0.98
# Correlations that differ by less than this are within each other's error, so the plainer gradient is preferred.
LEVEL = 0.05
# A gradient whose correlation is within this of the best one's may yet attack better, so it is attacked in full.
NEAR_BEST = 0.1
# Scores that are a fair summary of the logits, such as a mean softmax, have a gradient that agrees better than this.
MISLEADING = 0.7
# The most gradients that get a full attack, and the most that get a trial. They bound what a false defence may cost.
MOST_IN_FULL, MOST_TRIALS = 4, 2


@dataclass(frozen=True)
class Candidate:
    """A gradient, with the changes of margin that it predicts, `(N, directions)`."""

    gradient: Gradient
    predicted: Tensor


class GradientFinder:
    """Tries every repair on the images of `parts`, which are tasks on the user's own model."""

    def __init__(self, parts: Sequence[Task], replayable: bool) -> None:
        self.parts, self.model, self.replayable, self.seed = parts, parts[0].model, replayable, fresh_seed()
        self.errors: dict[str, str] = {}
        self.differences: dict[Repairs, Differences] = {}

    def find(self, inner: Model | None, repair: bool) -> list[Gradient]:
        """The distinct gradients, the main attack's first."""
        own = self.candidate(())
        found = [own] if own else []
        sound = own is not None and self.replayable and self.reference(()).is_sound(own.predicted)
        # Where the model's own gradient is true, a repair must first show on a few images that it may be truer.
        to_beat = own if own and self.measured(own).gradient.verified else None
        for outer in self.outer_repairs() if repair else ():
            for repairs in self.stacks(outer, plain_only=sound):
                if to_beat is None or repairs == outer or self.promises(repairs, to_beat):
                    self.add(found, self.candidate(repairs) or self.candidate(repairs[:1] + outer))
        if inner is not None and not (sound or (to_beat and self.parts[0].random)):
            predicted = attempt(partial(self.reference(()).predicted, inner))
            self.add(found, None if isinstance(predicted, Exception) else Candidate(Gradient(inner=True), predicted))
        gradients = [self.pruned(candidate) for candidate in self.ranked([self.measured(each) for each in found])]
        if gradients and inner is not None and not any(each.inner for each in gradients):
            gradients.append(Gradient(inner=True, in_full=False))
        return gradients

    def promises(self, repairs: Repairs, own: Candidate) -> bool:
        if (first := self.candidate(repairs, parts=1)) is None:
            return False
        count = len(first.predicted)
        if not self.parts[0].random:  # attacks on it are cheap, so any other gradient may as well be tried
            return not covers(replace(own, predicted=own.predicted[:count]), first)
        theirs, ours = (
            correlations(self.reference(each.gradient.repairs).actual(DIRECTIONS, parts=1), each.predicted[:count])
            for each in (first, own)
        )
        return bool(theirs.nanmean() > ours.nanmean() + LEVEL)

    def reference(self, repairs: Repairs) -> Differences:
        """The finite differences that a gradient under these repairs must predict."""
        outer = tuple(name for name in repairs if name in OUTER)
        if outer not in self.differences:
            self.differences[outer] = Differences(self.parts, repaired(self.model, outer), self.seed)
        return self.differences[outer]

    def outer_repairs(self) -> list[Repairs]:
        """None; and those that apply of calling on one image at a time and tapping the logits."""
        task = self.parts[0]
        inputs = attempt(partial(first_layer_inputs, self.model, task.images))
        split = not isinstance(inputs, Exception) and any(len(each) != len(task.images) for each in inputs)
        alone = (ONE_AT_A_TIME.name,) if split else ()
        return list(dict.fromkeys([(), alone, (TAP.name, *alone) if self.changes_logits(alone) else ()]))

    @torch.no_grad()
    def changes_logits(self, repairs: Repairs) -> bool:
        """Whether the model does more to its network's logits than scale or shift them."""

        def centred(repairs: Repairs) -> Tensor:
            with seeded(self.seed):
                logits = repaired(self.model, repairs)(self.parts[0].images)
            return (logits - logits.mean(1, keepdim=True)).flatten()

        tapped = attempt(partial(centred, (TAP.name, *repairs)))
        return not isinstance(tapped, Exception) and not torch.cosine_similarity(centred(repairs), tapped, 0) > 1 - 1e-5

    def stacks(self, outer: Repairs, plain_only: bool) -> Iterator[Repairs]:
        if outer:
            yield outer
        for repair in () if plain_only else REPAIRS.values():
            if repair.name not in OUTER:
                yield (repair.name, *repair.helpers, *outer)

    def candidate(self, repairs: Repairs, parts: int | None = None) -> Candidate | None:
        """None if the model fails under these repairs, or they give no gradient or spoil its logits."""
        exact = self.replayable and all(REPAIRS[name].exact or name in OUTER for name in repairs)
        predicted = attempt(partial(self.reference(repairs).predicted, repaired(self.model, repairs), exact, parts))
        if isinstance(predicted, Exception):
            self.errors[repairs[0] if repairs else OWN] = error_words(predicted)
            return None
        self.errors.pop(repairs[0] if repairs else OWN, None)
        return Candidate(Gradient(repairs), predicted) if predicted.any() else None

    def add(self, found: list[Candidate], candidate: Candidate | None) -> None:
        if candidate and candidate.predicted.any() and not any(covers(other, candidate) for other in found):
            found.append(candidate)

    def measured(self, candidate: Candidate) -> Candidate:
        if not self.replayable:
            return candidate
        gradient = candidate.gradient
        correlation, true = self.reference(gradient.repairs).assess(candidate.predicted)
        # A copy that answers otherwise than the model may be true to it near one point, and false near the next.
        exact = not gradient.inner and all(REPAIRS[name].exact or name in OUTER for name in gradient.repairs)
        return replace(candidate, gradient=replace(gradient, correlation=correlation, verified=true and exact))

    def ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        """The main attack's first, then the others that get a full attack, then those that get a trial."""

        def correlation(candidate: Candidate) -> float:
            return candidate.gradient.correlation or 0.0

        if not candidates:
            return []
        eligible = [each for each in candidates if each.gradient.verified] or candidates
        if candidates[0].gradient.own:
            eligible = [each for each in eligible if self.scores_mislead(candidates[0], each)] or eligible
        best = max(map(correlation, eligible))
        main = next(each for each in eligible if correlation(each) >= best - LEVEL)
        others = sorted((each for each in candidates if each is not main), key=correlation, reverse=True)
        if not main.gradient.verified:
            full = sorted(others, key=lambda each: not each.gradient.inner)
        elif main.gradient.own and (self.parts[0].random or best >= SOUND):
            full = []
        else:  # where the model jumps, the gradient that predicts best need not attack best
            full = [
                each
                for each in others
                if correlation(each) >= best - NEAR_BEST or (each.gradient.verified and best < SOUND)
            ]
        full = sorted(full[: MOST_IN_FULL - 1], key=lambda each: not each.gradient.verified)
        trials = [each for each in others if not any(each is other for other in full)][:MOST_TRIALS]
        return [main, *full, *(replace(each, gradient=replace(each.gradient, in_full=False)) for each in trials)]

    def pruned(self, candidate: Candidate) -> Gradient:
        """Its gradient, less the helpers that do not help."""
        gradient = candidate.gradient
        for name in gradient.repairs[1:] if gradient.in_full else ():
            fewer = tuple(other for other in gradient.repairs if other != name)
            if name in OUTER or (lesser := self.candidate(fewer)) is None:
                continue
            measured = self.measured(lesser).gradient
            if covers(lesser, candidate) or (measured.correlation or 0) > (gradient.correlation or 0) + LEVEL:
                gradient = replace(measured, verified=measured.verified or gradient.verified)
        return gradient

    def scores_mislead(self, own: Candidate, other: Candidate) -> bool:
        """Whether the `other` gradient's tapped logits give the model's answers, and yet slope another way."""
        if TAP.name not in other.gradient.repairs or not other.gradient.verified:
            return False
        answers = (self.reference(each.gradient.repairs).first_logits.argmax(1) for each in (own, other))
        return torch.equal(*answers) and bool(correlations(own.predicted, other.predicted).nanmean() < MISLEADING)


def covers(first: Candidate, second: Candidate) -> bool:
    """Whether the first gradient is the second, wherever that is not zero, and is held to the same differences."""
    alike = correlations(first.predicted, second.predicted) > SAME
    outer = [[name for name in each.gradient.repairs if name in OUTER] for each in (first, second)]
    return outer[0] == outer[1] and bool((alike | ~second.predicted.any(1)).all())
