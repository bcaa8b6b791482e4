"""What `thorough` adds: the other published attacks, and attacks aimed at the vote and at retries."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from squall import losses
from squall.attacks import APGD, DDN, AggMo, Square
from squall.attacks.gradients import Backprop
from squall.attacks.rules import Momentum
from squall.attacks.task import Task, mean_and_deviation, select
from squall.core.threats import L2
from squall.evaluation.checks.other_gradients import OtherGradients
from squall.evaluation.checks.transfer import SourceTransfer
from squall.evaluation.search import Search

# AutoAttack's steps for APGD, and the draws that each step averages on a random model.
STEPS, DRAWS = 100, 4
# Square's queries. It has had the near misses of a model that is not random already, and gains little against noise.
QUERIES = 500
# AggMo's steps, and a step size that crosses the ball in a tenth of them.
VOTE_STEPS, VOTE_REACH = 150, 1 / 8
# Against retries the attack follows the draws this many deviations above the mean margin. They are few, so it takes
# many small steps with a long memory.
RETRY_TAIL, RETRY_STEPS, RETRY_RULE = 2, 200, Momentum(0.98, reach=0.25)


def published_attacks(search: Search) -> None:
    setup = search.setup
    if not setup.substitutes:
        return
    main, draws = search.strongest, DRAWS if search.real.random else 1
    budget = f"{STEPS} steps of {draws} draws" if search.real.random else f"{STEPS} steps"
    search.attack("APGD on cross-entropy", budget, APGD(STEPS, draws), main, search.remaining())
    search.attack("APGD on DLR", budget, APGD(STEPS // 2, draws, restarts=2, loss=losses.dlr), main, search.remaining())
    if type(search.real.threat) is L2:
        search.attack("DDN", budget, DDN(STEPS, draws), main, search.remaining())
    for check in (OtherGradients(), SourceTransfer()):
        check.attack(search, search.remaining(), in_full=True)
    search.attack("Square", f"{QUERIES} queries", Square(QUERIES), setup.fast, search.remaining())


def retries_and_vote(search: Search) -> None:
    if not (search.real.random and search.setup.substitutes):
        return
    main, rows = search.strongest, search.remaining()
    search.attack("Momentum on rare draws", f"{RETRY_STEPS} steps", partial(at_retries, search), main, rows)
    # AggMo maximises the margin of the mean logits, so it is the attack on the vote.
    aggmo = AggMo(VOTE_STEPS, DRAWS, reach=VOTE_REACH)
    found, _ = search.attack("AggMo", f"{VOTE_STEPS} steps of {DRAWS} draws", aggmo, main, rows)
    search.for_vote = search.best.points
    if len(rows):
        real, candidates = search.real.take(rows), [search.best.points[rows], found]
        paired = real.paired(candidates, search.setup.budget.choice_draws)
        shares = (F.one_hot(real.goal.answer(answers), answers.shape[2]).float().mean(0) for answers in paired)
        chosen = select(candidates, torch.stack([real.margin(share) for share in shares]))
        search.for_vote = search.best.points.index_copy(0, rows, chosen)


def at_retries(search: Search, task: Task) -> Tensor:
    """One mistake is enough for an attacker who retries, so weigh each draw by how near it comes to one."""
    start = search.best.points[task.rows]
    margin, deviation = mean_and_deviation(task.margins([start], search.setup.budget.choice_draws)[0])

    def tail(logits: Tensor, labels: Tensor) -> Tensor:
        return ((task.margin(logits, labels) - margin) / deviation.clamp_min(1e-20) - RETRY_TAIL).sigmoid()

    return task.ascend(Backprop(task.model, tail), RETRY_RULE, RETRY_STEPS, start)
