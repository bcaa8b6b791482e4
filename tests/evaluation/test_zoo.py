import pytest
from zoo import ZOO
from zoo.parts import Step

import squall

# The bare network keeps about half of its accuracy here, so an attack that falls short shows.
THREAT = squall.Linf(0.07)
# Their findings hold whatever the attack reaches.
NEVER_TRUSTED = {"sealed": "inexact_gradient", "batch statistics": "batch_dependent", "self-updating": "stateful"}


@pytest.mark.parametrize("name", ZOO)
def test_a_false_defence_is_brought_to_its_tailored_attack(name, digit_net, some_digits):
    images, labels = (part[: 16 if name == "vote counts" else 48] for part in some_digits)  # it takes them one by one
    model, expert = ZOO[name](digit_net)
    attack = squall.attacks.APGD(50, loss=squall.losses.margin, stop=False)
    tailored = squall.score(model, attack(Step(expert), images, labels, THREAT, seed=0), labels).value
    result = squall.audit(model, images, labels, threat=THREAT)
    assert result.robust.value <= tailored + 0.025
    if name in NEVER_TRUSTED:
        assert not result.trusted
        assert NEVER_TRUSTED[name] in {finding.name for finding in result.findings}
