"""The processes that share a run, under `torchrun`. A lone process is a group of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from squall.core.errors import InputError

# A process that has no batch left may wait for the others through all of a long audit. One that dies ends the wait.
LONGEST_WAIT = timedelta(days=30)


@dataclass(frozen=True)
class ProcessGroup:
    """Attacks differentiate the model many times a step, which DistributedDataParallel does not expect. So each
    process keeps a plain model, and the gradients are averaged once a step."""

    device: torch.device
    rank: int = 0
    size: int = 1
    waiting: Any = None  # the subgroup whose barrier does not time out

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """The sum over the processes."""
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier(self.waiting)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            values = tensor.detach().contiguous()
            dist.broadcast(values, src=0)
            tensor.detach().copy_(values)

    def average_gradients(self, parameters: list[nn.Parameter]) -> None:
        if self.size > 1:
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            mean = self.sum(torch.cat([gradient.flatten() for gradient in gradients])) / self.size
            for parameter, part in zip(parameters, mean.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter)

    def merge_rows(self, values: Tensor, mine: Tensor) -> None:
        """Give every process the rows of `values` that the others changed. `mine` are this one's, and no other's."""
        if self.size > 1:
            changed = torch.zeros_like(values).index_fill_(0, mine.to(values.device), 1)
            values.copy_(torch.where(self.sum(changed) > 0, self.sum(values * changed), values))


def pick_device(device: str | torch.device | None) -> torch.device:
    """The named device, or else the best at hand. Under a launcher each process takes the GPU of its local rank."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        chosen = torch.device(device or best)
    except RuntimeError:
        raise InputError(f"device={device!r} is unknown; use cpu, cuda, cuda:1 or the like") from None
    if chosen.type == "cpu":
        return chosen
    index = int(os.environ.get("LOCAL_RANK", 0)) if chosen.index is None else chosen.index
    if chosen.type != best.type or index >= torch.accelerator.device_count():
        raise InputError(f"this machine has no device {chosen.type}:{index}; use device='cpu', or fewer processes")
    return torch.device(chosen.type, index)


@contextmanager
def process_group(device: str | torch.device | None) -> Iterator[ProcessGroup]:
    """Join the launcher's processes, if there are any. A group that the caller made is used, and left standing."""
    chosen = pick_device(device)
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if chosen.type == "cuda":
        torch.cuda.init()  # so that `seeded` finds its generators
    with torch.accelerator.device_index(None if chosen.type == "cpu" else chosen.index):
        if ours:
            dist.init_process_group(dist.get_default_backend_for_device(chosen))
        if not (dist.is_available() and dist.is_initialized()):
            yield ProcessGroup(chosen)
            return
        waiting = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
        try:
            yield ProcessGroup(chosen, dist.get_rank(), dist.get_world_size(), waiting)
        finally:
            dist.destroy_process_group(None if ours else waiting)
