"""Finding one of a model's classes by a name, a synonym or a WordNet id."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from squall.core.errors import InputError

IMAGENET_CLASSES = 1000
BACKGROUND = "background"
# Lists of the same classes spell a few in their own way: PyTorch's tutorial renames two of CIFAR-10's ten.
AGREEING_SHARE = 0.8
WORDNET_ID = re.compile(r"n\d{8}")
_NUMBER = re.compile(r"[+-]?\d+([.,](?!\d{3}$)\d+)?([eE][+-]?\d+)?")  # 1.000 could be one or a thousand.


class ClassIndex:
    """Finds a model's class by its name, by one of its comma-separated synonyms, or by its WordNet id."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)

    def number(self, label: str) -> int:
        found = self.candidates(label)
        if len(found) > 1:
            options = " or ".join(f"{number} ({self.classes[number]})" for number in sorted(found))
            raise InputError(f"the label {label!r} could be class {options}; label by WordNet id or class number")
        if not found and (lacking := self._lacks(label)):
            raise InputError(
                f"the label {label!r} is ImageNet's {lacking} ({imagenet().label_name_to_description(lacking)}), for "
                "which this model has no output; leave out those images, or label by WordNet id"
            )
        if not found:
            close = difflib.get_close_matches(_key(label), self._loose, 1, cutoff=0.8)
            cure = f"did you mean {close[0]!r}?" if close else "rename it, or check that the data is this model's"
            raise InputError(f"the label {label!r} is not among the model's classes ({some(self.classes)}); {cure}")
        return min(found)

    def candidates(self, label: str) -> set[int]:
        # In ImageNet even an exact name can be unclear: "maillot" is one class's name and another's synonym.
        if label in self._exact and not self.synsets:
            return self._exact[label]
        if self._lacks(label):
            return set()
        return self._loose.get(_key(label)) or self._by_synonyms(label)

    def agrees_with(self, names: Sequence[str]) -> bool:
        """Whether `names` are these classes in this order, allowing for a few that are spelled another way."""
        if len(names) != len(self.classes):
            return False
        found = [self.candidates(name) for name in names]
        fitting = (number in each if each else not is_number(names[number]) for number, each in enumerate(found))
        return sum(map(bool, found)) >= AGREEING_SHARE * len(names) and all(fitting)

    @cached_property
    def synsets(self) -> list[str] | None:
        """The WordNet id of each class, if these are the classes of one of ImageNet's releases."""
        if len(self.classes) < IMAGENET_CLASSES:
            return None
        from timm.data import infer_imagenet_subset

        if len(self.classes) == IMAGENET_CLASSES + 1:
            orders = [[BACKGROUND, *imagenet().label_names()], [*imagenet().label_names(), BACKGROUND]]
        else:
            release = infer_imagenet_subset({"num_classes": len(self.classes)})
            orders = [imagenet(release).label_names()] if release else []
        least = AGREEING_SHARE * len(self.classes)
        return next((order for order in orders if sum(map(share_a_name, self.classes, order)) > least), None)

    def _by_synonyms(self, label: str) -> set[int]:
        """The classes whose synonyms are all among the label's, or the reverse. One word in common proves little."""
        is_id, own = WORDNET_ID.fullmatch(label), _synonyms(label)
        if is_id and self.synsets:
            return set()
        found = set().union(*(self._loose.get(key, ()) for key in own))
        return {
            number
            for number in found
            if not (is_id and WORDNET_ID.fullmatch(self.classes[number]))
            and any(own <= theirs or theirs <= own for theirs in map(_synonyms, self._spellings[number]))
        }

    def _lacks(self, label: str) -> str | None:
        """The class of ImageNet-1k that `label` names, if a larger head is without it.

        Such a head may have the word in another sense: ImageNet-21k has no teddy bear, but a chemise called a teddy.
        """
        if len(self.classes) <= IMAGENET_CLASSES:
            return None
        meant = [imagenet().label_names()[number] for number in sorted(_imagenet_keys().get(_key(label), ()))]
        present = any(synset in self._loose or self._by_synonyms(synset) for synset in meant)
        return meant[0] if meant and not present else None

    @cached_property
    def _spellings(self) -> list[tuple[str, str]]:
        return list(zip(self.classes, self.synsets or self.classes, strict=True))

    @cached_property
    def _exact(self) -> dict[str, set[int]]:
        return _inverted([name] for name in self.classes)

    @cached_property
    def _loose(self) -> dict[str, set[int]]:
        return _inverted(_keys(name) | _keys(synset) for name, synset in self._spellings)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and (value := float(text.replace(",", "."))).is_integer() and abs(value) < 1e15


def whole(text: str) -> int:
    return int(float(text.replace(",", ".")))


def share_a_name(one: str, other: str) -> bool:
    return bool(_keys(one) & _keys(other))


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (", ..." if len(names) > 4 else "")


@cache
def imagenet(release: str = "imagenet-1k") -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo(release)


@cache
def _imagenet_keys() -> dict[str, set[int]]:
    return _inverted(map(_keys, imagenet().label_names()))


def _inverted(keys_of_classes: Iterable[Collection[str]]) -> dict[str, set[int]]:
    index = defaultdict(set)
    for number, keys in enumerate(keys_of_classes):
        for key in keys:
            index[key].add(number)
    return dict(index)


def _key(name: str) -> str:
    if is_number(name):
        return str(whole(name))
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _described(name: str) -> str:
    if WORDNET_ID.fullmatch(name):
        with suppress(KeyError):
            return imagenet().label_name_to_description(name)
    return name


def _synonyms(name: str) -> set[str]:
    return set(map(_key, _described(name).split(",")))


def _keys(name: str) -> set[str]:
    """Every way to write a class."""
    return {_key(name), _key(_described(name))} | _synonyms(name)
