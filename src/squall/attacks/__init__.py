"""Named attacks. Each is called as `attack(model, images, labels, threat)` and returns adversarial images."""

from squall.attacks.base import Attack
from squall.attacks.blackbox import SPSA, NAttack, Square, Transfer
from squall.attacks.distance import CW, DDN
from squall.attacks.gust import Gust
from squall.attacks.whitebox import APGD, FGSM, PGD, AggMo

__all__ = ["APGD", "CW", "DDN", "FGSM", "PGD", "SPSA", "AggMo", "Attack", "Gust", "NAttack", "Square", "Transfer"]

ATTACKS: dict[str, type[Attack]] = {
    attack.__name__.lower(): attack
    for attack in (Gust, FGSM, PGD, APGD, AggMo, CW, DDN, NAttack, Square, SPSA, Transfer)
}
