"""Does an attack on the user's second model do better than the main one?"""

from torch import Tensor, nn

from squall.attacks import Transfer
from squall.evaluation.checks.other_attack import TRIAL_STEPS, OtherAttack
from squall.evaluation.search import Offer, Search
from squall.evaluation.setup import Setup


def transfer_attack(search: Search, source: nn.Module, rows: Tensor, steps: int) -> Offer:
    attack = Transfer(steps, source=source)
    return search.attack("Transfer from the source model", f"{steps} steps", attack, search.setup.fast, rows)[1]


class SourceTransfer(OtherAttack):
    name = "transfer"
    title = "Transfer from the source model"
    finding = "transfer_wins"

    def applies(self, setup: Setup) -> bool:
        return setup.source is not None and bool(setup.substitutes)

    def attack(self, search: Search, rows: Tensor, in_full: bool) -> list[Offer]:
        source, steps = search.setup.source, search.setup.budget.other_steps if in_full else TRIAL_STEPS
        return [] if source is None else [transfer_attack(search, source, rows, steps)]
