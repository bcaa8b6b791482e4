"""Do the user's own adversarial images do better than the audit's?"""

from torch import Tensor

from squall.evaluation.checks.other_attack import Gains, OtherAttack, gains
from squall.evaluation.search import Offer, Search
from squall.evaluation.setup import Setup

CANDIDATES = "The user's candidates"


class Candidates(OtherAttack):
    """They have had every image already, so there is nothing to follow up."""

    name = "candidates"
    title = "The attack that made the candidates"
    finding = "candidates_win"
    sampled = False

    def applies(self, setup: Setup) -> bool:
        return setup.settings["candidates"] is not None

    def attack(self, search: Search, rows: Tensor, in_full: bool) -> list[Offer]:
        return [offer for offer in search.offers if offer.run.name == CANDIDATES]

    def measure(self, search: Search, rows: Tensor) -> Gains:
        return gains(search, self.attack(search, rows, in_full=True), rows, in_full=True)
