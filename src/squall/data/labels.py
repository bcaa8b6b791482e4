"""Turning labels as the data writes them into the model's class numbers, never by sort order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from squall.core.errors import InputError
from squall.core.validation import check_classes
from squall.data.classes import (
    IMAGENET_CLASSES,
    WORDNET_ID,
    ClassIndex,
    imagenet,
    is_number,
    share_a_name,
    some,
    whole,
)
from squall.data.listing import Listing, encodable

CLASSES_FILE = "classes.txt"
GIVE_ORDER = f"list the model's classes in its order, one a line, in a {CLASSES_FILE} beside the data"
# timm's largest head has 115,217 outputs. Numbers far past that are ids from a catalogue, and not places in a head.
MOST_CLASSES = 200_000

Translation = tuple[dict[str, int], dict[str, int]]
"""The class number of each label as it is written, and the mapping to show."""


@dataclass(frozen=True)
class Numbered:
    """int64 `(N,)` labels and targets, the classes that they count, and how they were translated."""

    labels: Tensor
    targets: Tensor | None
    classes: list[str] | None
    mapping: dict[str, int]


def number_labels(
    listing: Listing, classes: Sequence[str] | None, training: bool, listed: Sequence[str] | None = None
) -> Numbered:
    """Number the labels by the model's `classes`. Without them, only training may make up an order for names.

    The classes `listed` beside the data stand in for the model's. Where it has its own, they say what numbers mean.
    """
    labels = _as_text(listing.labels, listing.names, "label")
    targets = _as_text(listing.targets or [], listing.names, "target")
    classes, stored = ([*map(encodable, names or ())] for names in (classes or listed, listing.classes))
    written = sorted({*labels, *targets})
    numeric = all(map(is_number, written))
    if not numeric and not any(map(is_number, classes or stored)):
        _refuse_stray_text(written, [*labels, *targets], listing.names)
    if numeric and listed and not stored and not listing.outputs and not _named_by_numbers(listed, written):
        stored = list(listed)

    mapping: dict[str, int] = {}
    if numeric and stored:
        if not (classes or training or listing.outputs):
            _refuse_numbers_out_of_place(stored)
        numbers, mapping = _through_stored_names(written, stored, classes)
    elif numeric and listing.outputs:
        numbers = _as_numbers(written, classes)
    elif numeric and not classes:
        numbers = _as_numbers(written, None)
        _refuse_ids(numbers.values())
        if training:
            _refuse_counting_from_one(numbers.values())
    elif numeric and not _named_by_numbers(classes, written):
        numbers, mapping = _as_outputs(written, classes)
    else:
        classes = classes or stored or list(_own_classes(written, training))
        index = ClassIndex(classes)
        numbers = mapping = {label: index.number(label) for label in written}

    def tensor(texts: list[str]) -> Tensor:
        return torch.tensor([numbers[text] for text in texts])

    return Numbered(tensor(labels), tensor(targets) if targets else None, classes or stored or None, mapping)


def _as_text(labels: Sequence[Any], names: Sequence[str], role: str) -> list[str]:
    for label, name in zip(labels, names, strict=False):
        if not isinstance(label, str | int) and not (isinstance(label, float) and label.is_integer()):
            raise InputError(f"{name} has the {role} {label!r:.60}; give each image one class, by number or name")
    return [encodable(label) if isinstance(label, str) else str(int(label)) for label in labels]


def _named_by_numbers(classes: Sequence[str], written: list[str]) -> bool:
    """Whether the numbers are names, as for a model whose two classes are "3" and "7"."""
    named = [whole(name) for name in classes if is_number(name)]
    return len(named) == len(classes) or set(map(whole, written)) <= set(named)


def _refuse_stray_text(written: list[str], texts: list[str], names: Sequence[str]) -> None:
    """An "n/a" among class numbers must not turn them all into names."""
    strays = [label for label in written if not is_number(label)]
    if len(strays) < len(written) / 2:
        raise InputError(
            f"most labels are class numbers, but {names[texts.index(strays[0]) % len(names)]} has {strays[0]!r}; "
            f"write it in plain digits or, if they are all names, {GIVE_ORDER}"
        )


def _refuse_numbers_out_of_place(stored: Sequence[str]) -> None:
    moved = [number for number, name in enumerate(stored) if is_number(name) and whole(name) != number]
    if moved and all(map(is_number, stored)):
        raise InputError(
            f"the data's class {moved[0]} is called {stored[moved[0]]!r}, and the model does not say which of the two "
            f"numbers is its output; {GIVE_ORDER}"
        )


def _refuse_ids(numbers: Iterable[int]) -> None:
    if (highest := max(numbers)) >= MOST_CLASSES:
        raise InputError(
            f"the label {highest} is past the limit of {MOST_CLASSES:,} numbered classes; "
            f"if the numbers are names, {GIVE_ORDER}"
        )


def _refuse_counting_from_one(numbers: Iterable[int]) -> None:
    present = set(numbers)
    if len(present) > 1 and present == set(range(1, len(present) + 1)):
        raise InputError(
            f"the labels run from 1 to {len(present)}, so they seem to be counted from 1; subtract 1, or {GIVE_ORDER}"
        )


def _as_numbers(written: list[str], classes: Sequence[str] | None) -> dict[str, int]:
    numbers = {label: whole(label) for label in written}
    if (lowest := min(numbers.values())) < 0:
        raise InputError(f"a label is {lowest}, but classes count from 0; leave out the images that have no class")
    if classes:
        check_classes(torch.tensor(list(numbers.values())), len(classes))
    return numbers


def _as_outputs(written: list[str], classes: Sequence[str]) -> Translation:
    """Bare numbers count the model's outputs, unless they could as well count ImageNet-1k within a larger head."""
    numbers = _as_numbers(written, classes)
    if len(classes) <= IMAGENET_CLASSES or max(numbers.values()) >= IMAGENET_CLASSES:
        return numbers, {}
    synsets, usual = ClassIndex(classes).synsets, imagenet().label_names()
    if not synsets or synsets[:IMAGENET_CLASSES] == usual:
        return numbers, {}
    if synsets[1:] == usual and 0 in numbers.values():  # No image is labelled as the background.
        shifted = {label: number + 1 for label, number in numbers.items()}
        return shifted, shifted
    number = min(numbers.values())
    raise InputError(
        f"the model has {len(classes):,} outputs, so the label {number} could be its {classes[number]!r} or "
        f"ImageNet-1k's {imagenet().index_to_description(number)!r}; label by WordNet id, or list the classes that "
        f"the numbers count, one a line, in a {CLASSES_FILE} beside the data"
    )


def _through_stored_names(written: list[str], stored: list[str], classes: list[str]) -> Translation:
    """For data that numbers its labels by a list of names of its own."""
    numbers = _as_numbers(written, stored)
    if not classes or classes == stored or (index := ClassIndex(classes)).agrees_with(stored):
        return numbers, {}
    synsets = ClassIndex(stored).synsets if index.synsets else None

    def output(number: int) -> int:
        name = stored[number]
        # Its place in one of ImageNet's lists tells what a name such as "crane" does not.
        by_place = synsets and (share_a_name(name, synsets[number]) or not index.candidates(name))
        return index.number(synsets[number] if synsets and by_place else name)

    outputs = {number: output(number) for number in sorted(set(numbers.values()))}
    mapping = {stored[number]: found for number, found in outputs.items()}
    return {label: outputs[number] for label, number in numbers.items()}, mapping


def _own_classes(written: list[str], training: bool) -> Sequence[str]:
    if training and len(written) == 1:
        raise InputError(f"every image has the label {written[0]!r}; training needs at least two classes")
    if training:
        return written
    if all(map(WORDNET_ID.fullmatch, written)) and set(written) <= set(imagenet().label_names()):
        return imagenet().label_names()
    raise InputError(
        f"the labels are names ({some(written)}), and the model does not say which output is which; {GIVE_ORDER}"
    )
