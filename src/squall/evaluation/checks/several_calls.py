"""For a defence that calls networks several times and then decides by a rule that has no gradient.

A detector that overrules the first answer is one. Its gradient is true on either side of the rule, and says nothing of
how to cross it. So the rule is fitted, as a weighted sum of the calls' logits, and that sum is attacked.
"""

from dataclasses import replace

import torch
from torch import Tensor

from squall import losses
from squall.attacks import PGD, Gust
from squall.attacks.repairs import repaired
from squall.attacks.repairs.detaching import REATTACH
from squall.attacks.repairs.outputs import ONE_AT_A_TIME, TAP, tapped, with_heads
from squall.evaluation.checks.other_attack import TRIAL_STEPS, OtherAttack
from squall.evaluation.search import Offer, Search
from squall.evaluation.setup import Setup, Substitute
from squall.runtime.calling import Model

# The draws at each point that the fit sees, and its rounds. Each adds the points that the last attack found.
DRAWS, ROUNDS = 3, 2
# Equal weights are the `tap` repair, which has had its attack. Others must explain this share more of the answers.
BETTER = 0.02
# The inverse of the fit's ridge, for leads of deviation 1. A rule is exact, so the fit is hardly held back.
LOOSENESS = 100


def plain_tap(setup: Setup) -> Substitute | None:
    taps = (each for each in setup.substitutes if TAP.name in each.gradient.repairs)
    return next((each for each in taps if ONE_AT_A_TIME.name not in each.gradient.repairs), None)


@torch.no_grad()
def leads(model: Model, points: Tensor) -> Tensor:
    """By how much each call puts the model's answer ahead of the strongest other class, `(N, calls)`."""
    out, heads = with_heads(model, points)
    answers = out.argmax(1)
    rivals = losses.without_label(heads.mean(0), answers).argmax(1)
    return torch.stack([losses.pick(head, answers) - losses.pick(head, rivals) for head in heads], 1)


def fitted_weights(seen: list[Tensor]) -> Tensor | None:
    """Those under which the answers lead most often; None if equal weights do as well, or the calls vary in number."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    if len({each.shape[1] for each in seen}) > 1:
        return None
    rows = torch.cat(seen).cpu().nan_to_num(0.0, 0.0, 0.0)
    rows = rows / rows.std().clamp_min(1e-20)
    fit = LogisticRegression(C=LOOSENESS, fit_intercept=False)
    fit.fit(torch.cat([rows, -rows]).numpy(), [1] * len(rows) + [0] * len(rows))
    weights = torch.from_numpy(fit.coef_[0]).to(rows.dtype)
    gain = (rows @ weights > 0).float().mean() - (rows.sum(1) > 0).float().mean()
    return weights / weights.abs().sum() if gain > BETTER else None


class SeveralCalls(OtherAttack):
    name = "several_calls"
    title = "An attack on a fitted sum of the network's calls"
    finding = "other_gradient_wins"

    def applies(self, setup: Setup) -> bool:
        return plain_tap(setup) is not None

    def attack(self, search: Search, rows: Tensor, in_full: bool) -> list[Offer]:
        setup, offers = search.setup, list[Offer]()
        if (tap := plain_tap(setup)) is None or not len(rows) or search.real.whole_batch:
            return offers
        draws, steps = DRAWS if tap.random else 1, setup.budget.other_steps if in_full else TRIAL_STEPS
        seen = [leads(setup.model, search.best.points[rows]) for _ in range(draws)]
        if seen[0].shape[1] < 2:
            return offers
        # Calls that only feed the rule tend to be made without autograd.
        repairs = dict.fromkeys(name for name in (*tap.gradient.repairs, REATTACH.name) if name != TAP.name)
        model = repaired(tap.gradient.fast.build(setup.model, search.real.images), list(repairs))
        points = PGD(TRIAL_STEPS // 2, loss=losses.margin).run(search.task(tap).take(rows))
        for _ in range(ROUNDS):
            seen += [leads(setup.model, points) for _ in range(draws)]
            if (weights := fitted_weights(seen)) is None:
                break
            mixed = replace(tap, gradient=replace(tap.gradient, verified=False), call=tapped(model, weights))
            points, offer = search.attack("Gust on a fitted sum of calls", f"{steps} steps", Gust(steps), mixed, rows)
            offers.append(offer)
        return offers
