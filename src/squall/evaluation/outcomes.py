"""What happened to each image in an audit. Every figure of a result is worked out from these arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

EVIDENCE = "evidence/"


@dataclass(frozen=True)
class Outcomes:
    """Arrays with a row an image. Those of shape `(N, draws)` hold predicted classes, -1 for a non-finite answer.

    clean, attacked, plain: for the images as given, the audit's, and plain PGD's.
    clean_top5, attacked_top5: whether the label was among the first five.
    distance: the size of each perturbation, in the threat's norm.
    evidence: what the checks measured, by name; NaN where a check did not look at the image.
    voted: for the images that were aimed at the vote, where the audit made such.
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

    def hits(self, predictions: NDArray[np.int32]) -> NDArray[np.bool_]:
        return np.equal(predictions, self.labels[:, None])

    @property
    def resisted(self) -> NDArray[np.bool_]:
        """Whether each call denied the attacker's goal."""
        return self.hits(self.attacked) if self.targets is None else np.not_equal(self.attacked, self.targets[:, None])

    def arrays(self) -> dict[str, NDArray[Any]]:
        own = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "evidence"}
        evidence = {EVIDENCE + name: values for name, values in self.evidence.items()}
        return {name: values for name, values in own.items() if values is not None} | evidence

    @classmethod
    def joined(cls, parts: Sequence[Mapping[str, NDArray[Any]]]) -> Self:
        """The outcomes whose `arrays` are those of `parts`, end to end. Other entries are passed over."""
        names = sorted({name for part in parts for name in part})
        evidence = {
            name.removeprefix(EVIDENCE): np.concatenate(
                [part.get(name, np.full(len(part["labels"]), np.nan, np.float32)) for part in parts]
            )
            for name in names
            if name.startswith(EVIDENCE)
        }
        own = [field.name for field in fields(cls) if field.name in names]
        return cls(**{name: np.concatenate([part[name] for part in parts]) for name in own}, evidence=evidence)
