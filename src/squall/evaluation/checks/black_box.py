"""Does an attack without a gradient do better? Then the gradient misleads."""

from torch import Tensor

from squall.attacks import SPSA, Square
from squall.evaluation.checks.other_attack import OtherAttack
from squall.evaluation.search import Offer, Search
from squall.evaluation.setup import Setup

# Square's first, largest squares find most of what it ever will.
TRIAL_QUERIES = 64
# SPSA's pairs of queries a step, and their distance. So far apart, a pair's difference stands out of the model's noise.
PAIRS, DELTA = 16, 0.02


def black_box_attacks(search: Search, rows: Tensor, queries: int) -> list[Offer]:
    fast = search.setup.fast
    # A comparison of two noisy answers says little, so half of the queries go to an attack that averages them.
    square = queries // 2 if fast.random else queries
    offers = [search.attack("Square", f"{square} queries", Square(square), fast, rows)[1]]
    if fast.random:
        spsa = SPSA(max(square // (2 * PAIRS), 1), pairs=PAIRS, delta=DELTA)
        offers.append(search.attack("SPSA", f"{square} queries", spsa, fast, rows)[1])
    return offers


class BlackBox(OtherAttack):
    name = "black_box"
    title = "A black-box attack"
    finding = "black_box_wins"

    def applies(self, setup: Setup) -> bool:
        return bool(setup.substitutes)

    def attack(self, search: Search, rows: Tensor, in_full: bool) -> list[Offer]:
        if in_full:
            return black_box_attacks(search, rows, search.queries)
        return [search.attack("Square", f"{TRIAL_QUERIES} queries", Square(TRIAL_QUERIES), search.setup.fast, rows)[1]]
