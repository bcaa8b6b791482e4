"""Does the work that rows call for, and keeps it in a store where other experiments find it."""

import hashlib
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import nn

from squall.attacks import Attack, Transfer
from squall.data import ImageSet, Resize
from squall.defenses.barrage import barrages_in
from squall.defenses.ensemble import Ensemble
from squall.evaluation import identity
from squall.evaluation.analyses.gradients import GradientStatistics, gradient_statistics
from squall.evaluation.analyses.sweeps import varied
from squall.evaluation.audit import PROTOCOL, audit
from squall.evaluation.result import Result
from squall.experiments.parts import Model, Row, Scale, Setup, Training, TransferFrom
from squall.experiments.splits import Splits
from squall.models import open_model
from squall.nets.pretrained import Classifier
from squall.nets.surrogate import Surrogates
from squall.results.settings import Provenance
from squall.runtime import files
from squall.runtime.identity import describe
from squall.runtime.seeding import seeded
from squall.training.loop import train
from squall.training.state import read_history
from squall.training.surrogates import train_surrogates

LOCKS = ".locks"


@dataclass
class Runner:
    """Each piece of work has a folder in `store`, named by a digest of all that decides it."""

    data: str
    scale: Scale
    seed: int
    store: Path
    device: torch.device
    progress: Callable[[str], None]
    known: dict[Any, Any] = field(default_factory=dict)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.known:
            self.known[key] = make()
        return self.known[key]

    def path(self, kind: str, name: str, *causes: object) -> Path:
        return self.store / kind / f"{name}-{hashlib.sha256(repr(causes).encode()).hexdigest()[:12]}"

    @contextmanager
    def locked(self, folder: Path) -> Iterator[Path]:
        """Another process that wants this piece of work waits for the end of the block."""
        with FileLock(self.store / LOCKS / f"{folder.parent.name}-{folder.name}"):
            yield folder

    def folder(self, kind: str, name: str, *causes: object) -> AbstractContextManager[Path]:
        return self.locked(self.path(kind, name, *causes))

    def splits(self, model: Model) -> Splits:
        """The data, at the input size and with the classes of `model`."""
        while isinstance(model, Training) and model.start:
            model = model.start
        if isinstance(model, str):
            resize, classes = self.classifier(model).resize, self.classifier(model).classes
        else:
            resize, classes = Resize(self.scale.pick((8, 8), (32, 32), (32, 32))), None
        return self.once(
            (resize, repr(classes)),
            lambda: Splits.open(self.data, resize, classes, trains=not self.scale.model, seed=self.seed),
        )

    def images(self, setup: Setup) -> ImageSet:
        return self.splits(setup.model).test.sample(setup.images, self.seed)

    def classifier(self, model: Model) -> Classifier:
        def opened() -> Classifier:
            with seeded(self.seed, "model"):  # a user's function may draw weights
                found = open_model(self.words(model))
            return replace(found, module=found.module.to(self.device))

        return self.once(("classifier", model), opened)

    def words(self, model: Model) -> str:
        """What `open_model` takes: for a run, its folder, once it is trained to the end."""
        return model if isinstance(model, str) else self.once(("run", model), lambda: str(self.trained(model)))

    def place(self, run: Training) -> Path:
        """The run's folder. Its name holds no path, so that a store can be moved."""
        start = self.place(run.start).name if isinstance(run.start, Training) else run.start
        causes = run.recipe.model_dump(exclude_defaults=True), start, run.limit, self.splits(run).train.fingerprint()
        return self.path("models", f"{run.name}-seed{self.seed + run.seed}", *causes)

    def is_trained(self, run: Training) -> bool:
        return len(read_history(self.place(run))) >= run.recipe.epochs

    def trained(self, run: Training) -> Path:
        recipe = run.recipe.model_copy(update={"net": self.words(run.start)}) if run.start else run.recipe
        images, seed = self.splits(run).train, self.seed + run.seed

        def show(state: Any) -> None:
            self.progress(f"Training {run.name}, {state.step / state.steps:.0%}")

        with self.locked(self.place(run)) as folder:
            if not self.is_trained(run):  # going on with a finished run would still read all the data
                train(None, images, recipe, out=folder, seed=seed, limit=run.limit, device=self.device, progress=show)
        return folder

    def surrogates(self, model: Model) -> Surrogates:
        images, (steps, size) = self.splits(model).train, self.scale.surrogates

        def fitted() -> Surrogates:
            with self.folder("surrogates", f"seed{self.seed}", steps, size, images.fingerprint()) as folder:
                train_surrogates(
                    images, folder, steps=steps, batch_size=size, seed=self.seed, device=self.device,
                    progress=lambda name, errors: self.progress(f"Training surrogates, {name} done"),
                )  # fmt: skip
            return Surrogates.load(folder)

        return self.once(("surrogates", images), fitted)

    @contextmanager
    def defended(self, setup: Setup, learned: bool = False) -> Iterator[nn.Module]:
        """The setup's model with its barrage and its ensemble, for the length of the block."""
        with varied(self.classifier(setup.model).module, "" if setup.k is None else "k", setup.k) as model:
            for barrage in barrages_in(model):
                barrage.surrogates = self.surrogates(setup.model) if learned else None
                barrage.gradient = "learned" if learned else "exact"
            yield Ensemble(model, setup.members, setup.combine) if setup.members > 1 else model

    def under_audit(self, setup: Setup) -> Result:
        return self.once(setup, lambda: self.audited(setup, "audit", False, effort=self.scale.effort))

    def under_paper_attack(self, row: Row) -> Result:
        attack = row.attack
        if isinstance(attack, TransferFrom):
            source = self.classifier(attack.source).module
            attack = Transfer(attack.steps, attack.draws, source=source, smoothing=attack.smoothing)
        effort = self.scale.pick("quick", "standard", "standard")  # it sets only the scoring draws here
        name = type(attack).__name__.lower()
        return self.audited(row.attacked, name, row.needs_surrogates, effort, attack)

    def audited(self, setup: Setup, name: str, learned: bool, effort: str, attack: Attack | None = None) -> Result:
        images = self.images(setup)
        about: Provenance = {
            "model": setup.model.name if isinstance(setup.model, Training) else setup.model,
            "data": self.data,
            "hardware": self.hardware,
        }
        with self.defended(setup, learned) as model:
            causes = (
                *self.causes(model, setup, learned),
                setup.targeted,
                effort,
                attack and (identity.as_typed(attack), describe(attack)),
            )
            with self.folder("audits", name, *causes) as folder:
                return audit(
                    model, images, threat=setup.threat, effort=effort, seed=self.seed, targets=setup.targeted,
                    attack=attack or (), repair=attack is None, check=attack is None, out=folder, about=about,
                    progress=lambda done, count: self.progress(f"Running {name}, {done} of {count} images"),
                )  # fmt: skip

    def gradients(self, row: Row) -> tuple[GradientStatistics, str]:
        """The statistics, and the hardware that found them."""
        setup, steps, draws = row.setup, row.attack.steps, row.attack.draws
        learned = row.needs_surrogates
        with (
            self.defended(setup, learned) as model,
            self.folder("gradients", f"k{setup.k}", *self.causes(model, setup, learned), steps, draws) as folder,
        ):
            if not (folder / "about.json").exists():
                self.progress(f"Following gradients at k = {setup.k}")
                found = gradient_statistics(
                    model, self.images(setup), threat=setup.threat, steps=steps, draws=draws, seed=self.seed
                )
                files.write_tensors(folder / "values.safetensors", vars(found))
                files.write_json(folder / "about.json", {"hardware": self.hardware})
        values, about = files.read_tensors(folder / "values.safetensors"), files.read_json(folder / "about.json")
        return GradientStatistics(**values), about["hardware"]

    def causes(self, model: nn.Module, setup: Setup, learned: bool) -> tuple[object, ...]:
        """What decides any measurement of `model`."""
        surrogates = self.scale.surrogates if learned else None
        return (
            identity.model_digest(model),
            self.images(setup).fingerprint(),
            setup.radius,
            surrogates,
            self.seed,
            PROTOCOL,
        )

    @property
    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} {self.device.type}, threads: {torch.get_num_threads()}"
