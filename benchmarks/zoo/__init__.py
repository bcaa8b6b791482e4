"""False defences of different kinds around one network, each with the attack that an expert would write.

`ZOO[name](net)` gives the defended model, and a function whose gradient that expert would follow.
"""

from zoo.adaptive import ADAPTIVE
from zoo.masking import MASKING
from zoo.warps import WARPS

ZOO = MASKING | WARPS | ADAPTIVE
