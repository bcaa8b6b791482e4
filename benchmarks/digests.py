"""Digests of seeded audits, attacks and training runs. A change that only moves or renames code keeps them.

python benchmarks/digests.py CIFAR10 > before.txt    # then again after the change, on the same machine, and diff
"""

import hashlib
import sys
from collections.abc import Iterable, Iterator

import subjects
import torch
from zoo import ZOO

import squall

TINY = {"net": "resnet8", "width": 8, "epochs": 1, "steps": 2, "validation": 0.1}
RECIPES = ("cni-w-resnet20", "cni-a-resnet20", "bart-resnet20", "fast-resnet20", "mma-wrn28-4", "trades-wrn34-10")
DEFENCES = ("bit depth", "JPEG in Pillow", "hard vote", "sealed")


def digest(tensors: Iterable[torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(tensor.contiguous().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


def audited(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, **options: object) -> str:
    result = squall.audit(model, images, labels, **{"threat": squall.Linf(4 / 255)} | options)
    answers = map(torch.from_numpy, (result.outcomes.clean, result.outcomes.attacked, result.outcomes.plain))
    return f"{digest([result.adversarial, *answers])} {[finding.name for finding in result.findings]}"


def digests(data: str) -> Iterator[tuple[str, str]]:
    test = squall.data.open_data(data, "test")
    images, labels = test.load(range(24)), test.labels[:24]
    for name in subjects.SUBJECTS:
        yield f"audit {name}", audited(subjects.load(name), images, labels)
    for name in DEFENCES:
        yield f"audit {name}", audited(ZOO[name](subjects.plain())[0], images, labels, effort="quick")
    noisy = subjects.activation()
    yield "audit thorough", audited(noisy, images[:4], labels[:4], effort="thorough", threat=squall.L2(0.5))
    yield "audit targeted", audited(noisy, images, labels, targets=(labels + 1) % 10, png=True, batch_size=16)
    yield "score", str(squall.score(noisy, images, labels))
    for name, kind in squall.attacks.ATTACKS.items():
        settings = {"fgsm": {}, "transfer": {"steps": 5, "source": subjects.plain()}}.get(name, {"steps": 5})
        for threat in (squall.L2(0.5), squall.Linf(4 / 255))[: 1 if name in ("cw", "ddn") else 2]:
            found = [
                kind(**settings)(net, images[:8], labels[:8], threat, seed=0) for net in (noisy, subjects.robust())
            ]
            yield f"{name} {threat}", digest(found)
    for recipe in RECIPES:
        trained = squall.train(None, (test.load(range(300)), test.labels[:300]), recipe, **TINY)
        yield f"train {recipe}", digest(trained.state_dict().values())


if __name__ == "__main__":
    for line in digests(sys.argv[1]):
        print(*line, flush=True)
