"""The one notion of "the same job", for audits, saved results, sweeps and training runs.

A job is described by named parts, so that a refusal can say which one differs.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from squall.runtime.seeding import seeded

Parts = dict[str, Any]
"""By name: a short text; numbers that may differ by rounding; further parts; or None for what cannot be compared."""

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size, np.generic)
# Their code belongs to a release, which is recorded on its own.
LIBRARIES = ("torch", "squall", "numpy", "builtins")
# What every module has, and says nothing of one in particular.
BOOKKEEPING = frozenset(vars(nn.Module()))
# Objects are followed this deep, which reaches a setting inside a closure inside a list, and ends every cycle.
DEPTH = 5
# A text up to this long is kept as it is, so that a refusal can quote it.
READABLE = 40
# Logits count as the same within this share of the largest, as they are on two processors.
SAME_LOGITS = 1e-3


def digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode(errors="replace") if isinstance(content, str) else content).hexdigest()[:16]


def raw(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def image_digests(images: Tensor) -> Tensor:
    """A number for each float image, which depends on its pixels alone: int64 `(N,)`."""
    rows = images.detach().float().cpu().contiguous().numpy()
    return torch.from_numpy(np.array([hashlib.sha256(row).digest()[:8] for row in rows], "S8").view(np.int64))


def describe(value: Any, depth: int = DEPTH) -> str:
    """A text that is the same in every process for an equal value, and differs if its data or its code does."""
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, Tensor | np.ndarray):
        return digest(raw(value) if isinstance(value, Tensor) else repr(value.shape).encode() + value.tobytes())
    name, inner = type(value).__name__, partial(describe, depth=depth - 1)
    if not depth:
        return name
    if isinstance(value, nn.Module):
        return digest(repr(module_parts(value, depth - 1)))
    if isinstance(value, list | tuple | set | frozenset):
        return f"[{', '.join(sorted(map(inner, value)) if isinstance(value, set | frozenset) else map(inner, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{inner(key)}: {inner(item)}' for key, item in value.items())}}}"
    if isinstance(value, MethodType):
        return inner(value.__func__) + (type(value.__self__).__name__ if is_module(value) else inner(value.__self__))
    if isinstance(value, FunctionType):
        return describe_function(value, inner)
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if is_dataclass(value) and not isinstance(value, type):
        return name + describe_class(type(value)) + inner({f.name: getattr(value, f.name) for f in fields(value)})
    if in_library(type(value)):  # a generator, a device, a built-in function, a Python module, ...
        return getattr(value, "__name__", name)
    return name + describe_class(type(value)) + inner(getattr(value, "__dict__", None))


def is_module(method: MethodType) -> bool:
    return isinstance(method.__self__, nn.Module)


def in_library(item: Any) -> bool:
    package = (getattr(item, "__module__", None) or "builtins").partition(".")[0]
    return package in LIBRARIES and not (package == "squall" and is_dataclass(item))


def describe_function(function: FunctionType, inner: Callable[[Any], str]) -> str:
    """Its code, and what that reads from outside. Lists and dicts out there are left out: most are logs or caches."""
    if wrapped := getattr(function, "__wrapped__", None):
        return inner(wrapped)
    if in_library(function) and not function.__closure__:
        return function.__qualname__
    codes = list(nested(function.__code__))
    constants = [c for code in codes for c in code.co_consts if not isinstance(c, CodeType) and c != function.__doc__]
    outside = [function.__globals__.get(name) for code in codes for name in code.co_names]
    outside = [
        each for each in outside if not callable(each) or getattr(each, "__module__", None) == function.__module__
    ]
    outside += [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
    kept = [each for each in outside if isinstance(each, (*PLAIN, tuple, Tensor, np.ndarray, FunctionType, nn.Module))]
    read = [constants, function.__defaults__, function.__kwdefaults__, [e for e in kept if e is not function]]
    return digest(repr([(code.co_code, code.co_names) for code in codes]) + "".join(map(inner, read)))


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def describe_class(kind: type) -> str:
    """The methods and plain attributes that it does not have from a library."""
    members = [
        item
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in LIBRARIES
        for item in vars(base).items()
    ]
    kept = (*PLAIN, tuple, list, FunctionType)
    own = {
        name: value for name, value in members if isinstance(value, kept) and not re.fullmatch(r"__(?!call)\w+__", name)
    }
    return digest(describe(own, DEPTH - 1)) if own else ""


def module_parts(model: nn.Module, depth: int = DEPTH) -> Parts:
    """The model's layers, the code of the user's own, and each plain attribute of those that are not torch's."""
    layers, attributes = [], defaultdict(list)
    for place, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}
        torchs = type(module).__module__.startswith("torch.")
        layers.append((place, type(module).__name__, module.extra_repr() if torchs else ""))
        for name, value in own.items():
            if not torchs or name == "forward":
                attributes[name].append(describe(value, depth))
    code = [describe_class(kind) for kind in dict.fromkeys(map(type, model.modules()))] if depth == DEPTH else []
    parts = {"layers": digest(re.sub(r" at 0x\w+", "", repr(layers))), "code": digest(repr(code))}
    parts |= {} if depth == DEPTH else {"weights": weights_digest(model)}
    for name, values in attributes.items():
        text = ", ".join(values if len(set(values)) > 1 else values[:1])
        parts[f"attribute {name}"] = text if len(text) <= READABLE else digest(text)
    return parts


def weights_digest(model: nn.Module) -> str:
    found = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        found.update(raw(tensor))
    return found.hexdigest()[:16]


def model_parts(model: nn.Module, call: Callable[[], Tensor]) -> Parts:
    """`module_parts`, and the logits that `call` gives under a fixed seed, which show a change that those do not.

    What a call changes, such as a counter or a cache, cannot be compared. Nor can logits that no seed fixes.
    """
    before, answers = module_parts(model), []
    for _ in range(2):
        with seeded(0), torch.no_grad():
            logits = call()
        answers.append(logits[:, :16].float().nan_to_num(0.0, 0.0, 0.0).flatten().tolist())
    after = module_parts(model)
    parts = {name: text if before.get(name) == text else None for name, text in after.items()}
    return parts | {f"logits on {logits.device.type}": answers[0] if answers[0] == answers[1] else None}


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any], lenient: bool = False) -> Iterator[str]:
    """Each setting or part that differs, in words. Under "parts", one that either side lacks is not compared."""
    for name in {**stored, **wanted}:
        then, now = stored.get(name), wanted.get(name)
        if name == "parts":
            yield from differences(then or {}, now or {}, lenient=True)
        elif then == now or (lenient and None in (then, now)):
            continue
        elif lenient and isinstance(then, dict) and isinstance(now, dict):
            yield from (f"{name}: {words}" for words in differences(then, now, lenient))
        elif name.startswith("logits on"):
            if len(then) != len(now) or not np.allclose(now, then, rtol=0, atol=SAME_LOGITS * np.abs(then).max()):  # type: ignore[arg-type]
                yield "it answers differently"
        elif all(isinstance(text, str) and re.fullmatch(r"[0-9a-f]{16}", text) for text in (then, now)):
            yield f"{name} was different"
        else:
            yield f"{name} was {then} and is now {now}"
