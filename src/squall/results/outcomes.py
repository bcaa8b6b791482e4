"""What happened to each image in an audit. Every figure of a result is worked out from these arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

EVIDENCE = "evidence/"
# The measurements in `Outcomes.evidence` that belong to no check.
LEAST_DISTANCE, WITHOUT_RANDOMNESS, WITH_KNOWN_SEED = (
    "least distance",
    "right without randomness",
    "right with known seed",
)
NO_ANSWER = -1
PROGRESS_STEPS = np.unique(np.geomspace(1, 100_000, 120).round())
"""The numbers of steps an image, on average, at which the attack's progress is stored."""


@dataclass(frozen=True)
class Outcomes:
    """Arrays with a row an image. Those of shape `(N, draws)` hold predicted classes, -1 for a non-finite answer.

    Attributes:
        clean: The answers to the images as given.
        attacked: The answers to the adversarial images.
        plain: The answers to plain PGD's images.
        clean_top5: Whether the label was among the first five; and likewise `attacked_top5`.
        distance: The size of each perturbation, in the threat's norm.
        evidence: What the checks measured, by name; NaN where a check did not look at the image.
        voted: The answers to images that were aimed at the vote, where the audit made such.
        own: The answers to the audit's own images, where `attacked` holds those of a named attack.
        baseline: The answers of the classifier inside the defence under attack; and `baseline_clean` without.
    """

    labels: NDArray[np.int64]
    clean: NDArray[np.int32]
    attacked: NDArray[np.int32]
    plain: NDArray[np.int32]
    clean_top5: NDArray[np.bool_]
    attacked_top5: NDArray[np.bool_]
    distance: NDArray[np.float32]
    evidence: dict[str, NDArray[np.float32]]
    targets: NDArray[np.int64] | None = None
    voted: NDArray[np.int32] | None = None
    own: NDArray[np.int32] | None = None
    baseline: NDArray[np.int32] | None = None
    baseline_clean: NDArray[np.int32] | None = None

    def hits(self, predictions: NDArray[np.int32]) -> NDArray[np.bool_]:
        return np.equal(predictions, self.labels[:, None])

    def resisted(self, predictions: NDArray[np.int32], reject: int | None = None) -> NDArray[np.bool_]:
        """Whether each call denied the attacker's goal."""
        if self.targets is not None:
            return np.not_equal(predictions, self.targets[:, None])
        return self.hits(predictions) | (predictions == reject)

    def arrays(self) -> dict[str, NDArray[Any]]:
        own = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "evidence"}
        evidence = {EVIDENCE + name: values for name, values in self.evidence.items()}
        return {name: values for name, values in own.items() if values is not None} | evidence

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The outcomes with these `arrays`. Other entries are passed over."""
        arrays: dict[str, Any] = {name: values.numpy().copy() for name, values in tensors.items()}
        evidence = {name.removeprefix(EVIDENCE): arrays[name] for name in sorted(arrays) if name.startswith(EVIDENCE)}
        return cls(
            **{field.name: arrays[field.name] for field in fields(cls) if field.name in arrays}, evidence=evidence
        )
