"""What `thorough` adds to the main attack."""

import torch
from torch import Tensor

from squall import losses
from squall.attacks import APGD, DDN, AggMo, Square
from squall.attacks.gradients import Backprop
from squall.attacks.gust import SURE, Campaign
from squall.attacks.rules import Momentum
from squall.attacks.task import Task, select
from squall.core.threats import L2
from squall.evaluation.assault import CHECK_DRAWS, Assault
from squall.evaluation.challengers import challengers


def run_portfolio(assault: Assault) -> None:
    """Every other attack, on the images that are still open. Each image keeps its best."""
    if not assault.diagnosis.views or not len(rows := assault.standing(SURE)):
        return
    task = assault.task.take(rows)
    draws = 4 if task.random else 1
    tries = [APGD(100, draws).run(task), APGD(50, draws, restarts=2, loss=losses.dlr).run(task)]
    others = challengers(assault, own=True)
    tries += [challenger(task, True) for name, challenger in others.items() if name != "black box"]
    tries += [DDN(100, draws).run(task)] if isinstance(task.threat, L2) else []
    tries.append(Square(500 if task.random else 1500).run(assault.blind(task)))
    if task.random:
        tries += [at_retries(task, assault.points[rows]), AggMo(150, draws, reach=1 / 8).run(task)]
    assault.improve(rows, *tries)
    if task.random:  # AggMo climbs the mean logits, so it is the attack on the vote
        voted = best_for_vote(assault, rows, [assault.points[rows], tries[-1]])
        assault.voted = assault.points.index_copy(0, rows, voted)


def at_retries(task: Task, start: Tensor) -> Tensor:
    """One mistake is enough for an attacker who retries, so weigh each draw by how near it comes to one."""
    lead, spread = Campaign.summary(task.leads([start], 4 * CHECK_DRAWS)[0])

    def tail(logits: Tensor, labels: Tensor) -> Tensor:
        return ((task.lead(logits, labels) - lead) / spread.clamp_min(1e-20) - 2).sigmoid()

    return task.ascend(Backprop(task.model, tail), Momentum(0.98, reach=0.25), 200, start)


def best_for_vote(assault: Assault, rows: Tensor, candidates: list[Tensor]) -> Tensor:
    judge, leads = assault.judge.take(rows), []
    for answers in judge.paired(candidates, assault.effort.choice_draws):
        leads.append(judge.lead((answers == answers.amax(2, keepdim=True)).float().mean(0)))
    return select(candidates, torch.stack(leads))
