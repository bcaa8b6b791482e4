"""What `thorough` adds to the main attack."""

import torch
from torch import Tensor

from squall import losses
from squall.attacks import APGD, DDN, AggMo, Square
from squall.attacks.gradients import Backprop
from squall.attacks.gust import SURE, GustRun
from squall.attacks.rules import Momentum
from squall.attacks.task import Task, select
from squall.core.threats import L2
from squall.evaluation.other_attacks import other_attacks
from squall.evaluation.search import CHECK_DRAWS, Search


def run_portfolio(search: Search) -> None:
    """Every other attack, on the images that are still open. Each image keeps its best."""
    if not search.diagnosis.views or not len(rows := search.remaining(SURE)):
        return
    task = search.task.take(rows)
    draws = 4 if task.random else 1
    tries = [APGD(100, draws).run(task), APGD(50, draws, restarts=2, loss=losses.dlr).run(task)]
    others = other_attacks(search, own=True)
    tries += [other_attack(task, True) for name, other_attack in others.items() if name != "black box"]
    tries += [DDN(100, draws).run(task)] if isinstance(task.threat, L2) else []
    tries.append(Square(500 if task.random else 1500).run(search.blind(task)))
    if task.random:
        tries += [at_retries(task, search.points[rows]), AggMo(150, draws, reach=1 / 8).run(task)]
    search.improve(rows, *tries)
    if task.random:  # AggMo climbs the mean logits, so it is the attack on the vote
        voted = best_for_vote(search, rows, [search.points[rows], tries[-1]])
        search.voted = search.points.index_copy(0, rows, voted)


def at_retries(task: Task, start: Tensor) -> Tensor:
    """One mistake is enough for an attacker who retries, so weigh each draw by how near it comes to one."""
    margin, spread = GustRun.summary(task.margins([start], 4 * CHECK_DRAWS)[0])

    def tail(logits: Tensor, labels: Tensor) -> Tensor:
        return ((task.margin(logits, labels) - margin) / spread.clamp_min(1e-20) - 2).sigmoid()

    return task.ascend(Backprop(task.model, tail), Momentum(0.98, reach=0.25), 200, start)


def best_for_vote(search: Search, rows: Tensor, candidates: list[Tensor]) -> Tensor:
    real, margins = search.real.take(rows), []
    for answers in real.paired(candidates, search.effort.choice_draws):
        margins.append(real.margin((answers == answers.amax(2, keepdim=True)).float().mean(0)))
    return select(candidates, torch.stack(margins))
