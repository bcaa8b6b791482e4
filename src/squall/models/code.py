"""A model from the user's own code: `file.py:function` or `package.module:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import nn

from squall.core.errors import InputError
from squall.data.opening import PICKLES
from squall.models.attributes import as_classifier
from squall.nets.pretrained import Classifier

FORMS = "file.py:function, package.module:function, torchvision:NAME, timm:NAME, hf:NAME, a .pt2 file or a run's folder"
AS_WEIGHTS = "name the network, as torchvision:resnet18 or file.py:function, and give this file as --weights"
USER_MODULE = "squall_user_"


def from_code(spec: str) -> Classifier:
    place, _, name = spec.rpartition(":")
    for path in map(Path, (spec, place)):
        if path.suffix.lower() in PICKLES and (path.exists() or path == Path(spec)):
            raise InputError(
                f"{path} is a pickle, which can run any code, so Squall does not load it as a model; {AS_WEIGHTS}"
            )
    if spec.endswith(".safetensors"):
        raise InputError(f"{spec} holds only weights; give the folder of the run that wrote it, or {AS_WEIGHTS}")
    if spec.endswith(".py"):
        raise InputError(f"{spec} needs the name of the function that builds the model, as in {spec}:load")
    is_file = place.endswith(".py")
    if not name.isidentifier() or not (is_file or all(map(str.isidentifier, place.split(".")))):
        raise InputError(f"there is no model {spec!r}; give {FORMS}")
    file = Path(place).expanduser().resolve()
    if is_file and not file.is_file():
        raise InputError(f"{file} does not exist; check the path in {spec}")

    with _importing_from(file.parent if is_file else Path.cwd()):
        with _users_code(f"importing {place}"):
            module = _import_file(file) if is_file else importlib.import_module(place)
        built = _attribute(module, name, place)
        if callable(built) and not isinstance(built, nn.Module):
            with _users_code(f"calling {spec} with no arguments"):
                built = built()
    if isinstance(built, Classifier):
        return built
    if not isinstance(built, nn.Module):
        raise InputError(f"{spec} gave a {type(built).__name__}; it must return the model, as a torch.nn.Module")
    return as_classifier(built)


def _attribute(module: ModuleType, name: str, place: str) -> object:
    if not hasattr(module, name):
        functions = inspect.getmembers(module, inspect.isfunction)
        own = [key for key, function in functions if function.__module__ == module.__name__]
        cure = f"choose from {', '.join(own)}" if own else "add a function of that name that returns the model"
        raise InputError(f"{place} has no `{name}`; {cure}")
    return getattr(module, name)


def _import_file(file: Path) -> ModuleType:
    _forget_other_siblings(file.parent)
    # A name of its own keeps a file such as `models.py` from replacing a module that is in use.
    name = USER_MODULE + hashlib.sha256(bytes(file)).hexdigest()[:12]
    found = importlib.util.spec_from_file_location(name, file)
    if found is None or found.loader is None:
        raise ImportError(f"{file} is not a Python source file")
    sys.modules[name] = module = importlib.util.module_from_spec(found)  # Dataclasses look their module up here.
    found.loader.exec_module(module)
    return module


def _forget_other_siblings(folder: Path) -> None:
    """Keep the `net.py` beside a model that was opened earlier from standing in for the one in `folder`."""
    loaded = dict(sys.modules)
    users = [module for name, module in loaded.items() if name.startswith(USER_MODULE)]
    others = {Path(inspect.getfile(module)).parent for module in users} - {folder}
    siblings = {path.name.removesuffix(".py") for path in folder.iterdir()}
    for name, module in loaded.items():
        top = name.partition(".")[0]
        if top in siblings and (file := getattr(module, "__file__", None)):
            homes = (other / place for other in others for place in (top, f"{top}.py"))
            if any(map(Path(file).is_relative_to, homes)):
                del sys.modules[name]


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Search `folder` first for the block, and last from then on, for imports that the model makes as it runs."""
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    """Turn a failure in the user's code into one message that points at their line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = (sys.prefix, sys.base_prefix, __file__, "<")
        theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
        where = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise InputError(f"{doing} raised {type(error).__name__}{where}: {error}; {_cure(error)}") from error


def _cure(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return 'put the script\'s own work under `if __name__ == "__main__":`'
    if isinstance(error, ModuleNotFoundError):
        return "install it, or check its name"
    if isinstance(error, ImportError) and "relative import" in str(error):
        return "give it as package.module:function"
    return "correct that, so that the function returns the model"
