"""Do the classifier inside the defence, or other substitutes that are not true to the model, beat the main attack?"""

from torch import Tensor

from squall.evaluation.checks.other_attack import Gains, OtherAttack, gains
from squall.evaluation.checks.other_gradients import gust_on
from squall.evaluation.search import Offer, Search
from squall.evaluation.setup import Setup


class Substitutes(OtherAttack):
    """They have had every image already. If the baseline's images win, the inner classifier gets a full attack."""

    name = "substitutes"
    title = "Transfer from the inner classifier or another substitute"
    finding = "other_gradient_wins"
    sampled = False

    def applies(self, setup: Setup) -> bool:
        others = [each.gradient for each in setup.substitutes[1:] if each.gradient.in_full]
        return setup.diagnosis.verified and (setup.inner is not None or any(not each.verified for each in others))

    def measure(self, search: Search, rows: Tensor) -> Gains:
        offers = [
            offer for offer in search.offers if offer.gradient and not (offer.gradient.verified or offer.gradient.own)
        ]
        done = search.setup.inner is None or any(
            each.gradient.inner and each.gradient.in_full for each in search.setup.substitutes
        )
        return gains(search, offers, rows, in_full=done)

    def attack(self, search: Search, rows: Tensor, in_full: bool) -> list[Offer]:
        inner = search.setup.inner
        return [] if inner is None else [gust_on(search, inner, rows, search.setup.budget.other_steps)]
