"""Turning labels as the data writes them into the model's class numbers, never by sort order."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from squall.core.validation import check_classes
from squall.data.listing import Listing

CLASSES_FILE = "classes.txt"
GIVE_ORDER = f"list the model's classes in its order, one a line, in a {CLASSES_FILE} beside the data"
_NUMBER = re.compile(r"[+-]?\d+([.,](?!\d{3}$)\d+)?([eE][+-]?\d+)?")  # 1.000 could be one or a thousand.
_WORDNET_ID = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class Numbered:
    """int64 `(N,)` labels and targets, the classes that they count, and how they were translated."""

    labels: Tensor
    targets: Tensor | None
    classes: list[str] | None
    mapping: dict[str, int]


def number_labels(listing: Listing, classes: Sequence[str] | None, training: bool) -> Numbered:
    """Number the labels by the model's `classes`. Without them, only training may make up an order for names."""
    labels = _as_text(listing.labels, listing.names, "label")
    targets = _as_text(listing.targets or [], listing.names, "target")
    written = sorted({*labels, *targets})
    numeric = all(map(_is_number, written))
    if not numeric and not any(map(_is_number, classes or listing.classes or ())):
        _refuse_stray_text(written, [*labels, *targets], listing.names)

    if numeric and listing.classes:
        numbers, mapping = _through_stored_names(written, listing.classes, classes)
        classes = classes or listing.classes
    elif numeric and not (classes and _named_by_numbers(classes, written)):
        numbers, mapping = _as_numbers(written, classes), {}
        if training and not classes:
            _refuse_counting_from_one(numbers.values())
    else:
        classes = classes or listing.classes or _own_classes(written, training)
        index = ClassIndex(classes)
        numbers = mapping = {label: index.number(label) for label in written}

    def tensor(texts: list[str]) -> Tensor:
        return torch.tensor([numbers[text] for text in texts])

    return Numbered(tensor(labels), tensor(targets) if targets else None, list(classes) if classes else None, mapping)


def _as_text(labels: Sequence[Any], names: Sequence[str], role: str) -> list[str]:
    for label, name in zip(labels, names, strict=False):
        if not isinstance(label, str | int) and not (isinstance(label, float) and label.is_integer()):
            raise ValueError(f"{name} has the {role} {label!r:.60}; give each image one class, by number or name")
    return [label if isinstance(label, str) else str(int(label)) for label in labels]


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and (value := float(text.replace(",", "."))).is_integer() and abs(value) < 1e15


def _whole(text: str) -> int:
    return int(float(text.replace(",", ".")))


def _named_by_numbers(classes: Sequence[str], written: list[str]) -> bool:
    """Whether the numbers are names, as for a model whose two classes are "3" and "7"."""
    return all(map(_is_number, classes)) or set(written) <= set(classes)


def _refuse_stray_text(written: list[str], texts: list[str], names: Sequence[str]) -> None:
    """An "n/a" among class numbers must not turn them all into names."""
    strays = [label for label in written if not _is_number(label)]
    if len(strays) < len(written) / 2:
        raise ValueError(
            f"most labels are class numbers, but {names[texts.index(strays[0]) % len(names)]} has {strays[0]!r}; "
            f"write it in plain digits or, if they are all names, {GIVE_ORDER}"
        )


def _as_numbers(written: list[str], classes: Sequence[str] | None) -> dict[str, int]:
    numbers = {label: _whole(label) for label in written}
    if (lowest := min(numbers.values())) < 0:
        raise ValueError(f"a label is {lowest}, but classes count from 0; leave out the images that have no class")
    if classes:
        check_classes(torch.tensor(list(numbers.values())), len(classes))
    return numbers


def _refuse_counting_from_one(numbers: Iterable[int]) -> None:
    present = set(numbers)
    if len(present) > 1 and present == set(range(1, len(present) + 1)):
        raise ValueError(
            f"the labels run from 1 to {len(present)}, so they seem to be counted from 1; subtract 1, or {GIVE_ORDER}"
        )


def _through_stored_names(
    written: list[str], stored: Sequence[str], classes: Sequence[str] | None
) -> tuple[dict[str, int], dict[str, int]]:
    """Numbers, and the mapping to show, for data that numbers its labels by a list of names of its own."""
    numbers = _as_numbers(written, stored)
    if not classes or list(classes) == list(stored) or (index := ClassIndex(classes)).agrees_with(stored):
        return numbers, {}
    mapping = {stored[number]: index.number(stored[number]) for number in sorted(set(numbers.values()))}
    return {label: mapping[stored[number]] for label, number in numbers.items()}, mapping


def _own_classes(written: list[str], training: bool) -> Sequence[str]:
    if training and len(written) == 1:
        raise ValueError(f"every image has the label {written[0]!r}; training needs at least two classes")
    if training:
        return written
    if all(map(_WORDNET_ID.fullmatch, written)) and set(written) <= set(_imagenet().label_names()):
        return _imagenet().label_names()
    raise ValueError(
        f"the labels are names ({_some(written)}), and the model does not say which output is which; {GIVE_ORDER}"
    )


class ClassIndex:
    """Finds a model's class by its name, by one of its comma-separated synonyms, or by its WordNet id."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)

    def number(self, label: str) -> int:
        found = self.candidates(label)
        if len(found) > 1:
            options = " or ".join(f"{number} ({self.classes[number]})" for number in sorted(found))
            raise ValueError(f"the label {label!r} could be class {options}; label by class number or WordNet id")
        if not found:
            close = difflib.get_close_matches(_key(label), self._loose, 1, cutoff=0.8)
            cure = f"did you mean {close[0]!r}?" if close else "rename it, or check that the data is this model's"
            raise ValueError(f"the label {label!r} is not among the model's classes ({_some(self.classes)}); {cure}")
        return min(found)

    def candidates(self, label: str) -> set[int]:
        # In ImageNet even an exact name can be unclear: "maillot" is one class's name and another's synonym.
        if label in self._exact and not self._is_imagenet:
            return self._exact[label]
        if found := self._loose.get(_key(label)):
            return found
        if self._is_imagenet and _WORDNET_ID.fullmatch(label):
            return set()  # Another synset may share a word with one of the thousand.
        return set().union(*(self._loose.get(key, ()) for key in _keys(label)))

    def agrees_with(self, names: Sequence[str]) -> bool:
        """Whether `names` are these classes in this order, allowing for a few that are spelled another way."""
        if len(names) != len(self.classes):
            return False
        known = [(number, found) for number, name in enumerate(names) if (found := self.candidates(name))]
        return len(known) >= 0.8 * len(names) and all(number in found for number, found in known)

    @cached_property
    def _is_imagenet(self) -> bool:
        if len(self.classes) != 1000:
            return False
        pairs = zip(self.classes, _imagenet().label_names(), strict=True)
        return sum(bool(_keys(name) & _keys(synset)) for name, synset in pairs) > 800

    @cached_property
    def _exact(self) -> dict[str, set[int]]:
        return _inverted([name] for name in self.classes)

    @cached_property
    def _loose(self) -> dict[str, set[int]]:
        synsets = _imagenet().label_names() if self._is_imagenet else self.classes
        return _inverted(_keys(name) | _keys(synset) for name, synset in zip(self.classes, synsets, strict=True))


def _inverted(keys_of_classes: Iterable[Collection[str]]) -> dict[str, set[int]]:
    index = defaultdict(set)
    for number, keys in enumerate(keys_of_classes):
        for key in keys:
            index[key].add(number)
    return dict(index)


def _key(name: str) -> str:
    if _is_number(name):
        return str(_whole(name))
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _keys(name: str) -> set[str]:
    """Every way to write a class."""
    described = name
    if _WORDNET_ID.fullmatch(name):
        with suppress(KeyError):
            described = _imagenet().label_name_to_description(name)
    return {_key(text) for text in (name, described, *described.split(","))}


@cache
def _imagenet() -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo()


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (", ..." if len(names) > 4 else "")
