"""All that a run needs in order to go on after a kill, in one safetensors file that each epoch replaces whole."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from squall.runtime import files

STATE, METRICS = "state.safetensors", "metrics.jsonl"
NOTES = "notes"


def read_history(path: Path) -> list[dict[str, Any]]:
    """The metrics of each epoch that the run in `path` has finished. They are written after its checkpoint."""
    return list(map(json.loads, (path / METRICS).read_bytes().splitlines())) if (path / METRICS).exists() else []


@dataclass
class State:
    """The generators have no place here, since each epoch seeds its own."""

    model: nn.Module
    objective: nn.Module
    optimizers: Sequence[Optimizer]
    average: dict[str, Tensor]  # of the weights; empty unless the recipe asks for one
    history: list[dict[str, Any]] = field(default_factory=list)  # a row of metrics for each finished epoch
    chosen: dict[str, Tensor] = field(default_factory=dict)  # the weights of the best epoch so far

    def choose(self) -> None:
        self.chosen = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}

    def write(self, path: Path) -> None:
        parts = {"model": self.model.state_dict(), "objective": self.objective.state_dict(), "chosen": self.chosen}
        parts["average"] = self.average
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        for number, optimizer in enumerate(optimizers):
            parts |= {f"optimizer{number}/{index}": slots for index, slots in optimizer["state"].items()}
        tensors = {f"{part}/{name}": value for part, named in parts.items() for name, value in named.items()}
        notes = {"history": self.history, "groups": [optimizer["param_groups"] for optimizer in optimizers]}
        tensors[NOTES] = torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8)
        files.write_tensors(path, tensors)

    def read(self, path: Path) -> None:
        # Copies, because the file's tensors are mapped from a file that the next epoch replaces.
        tensors = {name: value.clone() for name, value in files.read_tensors(path).items()}
        notes = json.loads(tensors.pop(NOTES).numpy().tobytes())
        self.history, self.chosen = notes["history"], under("chosen", tensors)
        self.model.load_state_dict(under("model", tensors))
        self.objective.load_state_dict(under("objective", tensors))
        for name, value in self.average.items():
            value.copy_(tensors[f"average/{name}"])
        for number, (optimizer, groups) in enumerate(zip(self.optimizers, notes["groups"], strict=True)):
            slots: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in under(f"optimizer{number}", tensors).items():
                index, name = key.split("/")
                slots[int(index)][name] = value
            optimizer.load_state_dict({"state": slots, "param_groups": groups})


def under(part: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(f"{part}/"): value for key, value in tensors.items() if key.startswith(f"{part}/")}
