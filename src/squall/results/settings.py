"""The two dictionaries that say how a result came about. Keys that are not required are absent from older results."""

from typing import Any, NotRequired, TypedDict


class Settings(TypedDict):
    """All that decides an audit's figures. `model`, `data`, `targets`, `source` and `candidates` are digests.

    `parts` tells apart jobs whose other settings agree; see `runtime.identity`.
    """

    model: str
    data: str
    images: int
    shape: list[int]
    threat: dict[str, Any]
    effort: str
    seed: int
    attacks: list[str]
    targets: str | None
    source: str | None
    repair: bool
    png: bool
    batch_size: int
    squall: NotRequired[str]
    protocol: NotRequired[int]
    reject: NotRequired[int | None]
    restrict: NotRequired[list[int] | None]
    candidates: NotRequired[str | None]
    checks: NotRequired[list[str]]
    repairs: NotRequired[list[str]]
    parts: NotRequired[dict[str, Any]]


class Seconds(TypedDict):
    audit: float
    a_call: float


class Provenance(TypedDict, total=False):
    """Names, versions and times, which decide no figure."""

    model: str
    data: str
    command: str
    hardware: str
    outputs: int
    device: str
    squall: str
    torch: str
    seconds: Seconds
    classes: list[str] | None
    mapping: dict[str, int]
    resize: dict[str, Any] | None
    names: list[str]
    normalization: dict[str, list[float]] | None
