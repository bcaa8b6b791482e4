"""The model under training, run as fast as the hardware and the size of the job allow."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from squall.core.errors import error_words
from squall.defenses.barrage import Barrage
from squall.models.checkpoints import split_barrage
from squall.nets.registry import LIBRARIES
from squall.nets.resnet import Block
from squall.runtime import winograd
from squall.runtime.calling import Model, attempt
from squall.runtime.fast import DenseNoise, Plan, tuned
from squall.runtime.graphs import Graphed
from squall.runtime.memory import MicroBatches
from squall.runtime.outputs import as_logits
from squall.runtime.planner import plan_training
from squall.runtime.processes import ProcessGroup
from squall.training.loader import Batch
from squall.training.recipe import Recipe

# IAAT changes its rule during a run, and L2L steps a second network, so neither repeats one sequence of kernels.
CHANGING_OBJECTIVES = ("iaat", "l2l")


def choose_plan(model: nn.Module, recipe: Recipe, images: Tensor, pixels: int, net: str | None) -> Plan:
    """`pixels` is the size of the whole job. `net` names the network if Squall built it, so that it compiles."""
    compile = False if recipe.compile == "auto" and net is None else recipe.compile
    plan = plan_training(copy.deepcopy(split_barrage(model)[1]).eval(), images, pixels, recipe.precision, compile)
    return replace(plan, graph=images.is_cuda and repeats_its_kernels(recipe, net))


def repeats_its_kernels(recipe: Recipe, net: str | None) -> bool:
    """Whether every step launches the same kernels. A stranger's code may draw in Python, which a graph freezes."""
    own = net is not None and not net.startswith(LIBRARIES)
    return own and not recipe.barrage and recipe.objective not in CHANGING_OBJECTIVES


class Learner:
    """`model` under `plan`, from images to float32 logits. The barrage stays in float32, and is never compiled."""

    def __init__(self, model: nn.Module, recipe: Recipe, plan: Plan, group: ProcessGroup) -> None:
        self.model, self.plan, self.group, self.device = model, plan, group, group.device
        self.clip, self.micro_batches = recipe.clip, MicroBatches(recipe.batch_size)
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.fixed_norms = [m for m in model.modules() if recipe.keep_statistics and isinstance(m, _BatchNorm)]
        fuses = plan.winograd and winograd.available()
        self.fused_blocks = [m for m in model.modules() if fuses and isinstance(m, Block)]
        self.switch(training=True)
        self.final_barrage, self.net = split_barrage(model)
        self.barrage = Barrage(recipe.barrage, exclude=recipe.exclude) if recipe.barrage else self.final_barrage
        # Watching every call costs a little, and Squall's own layers need no help.
        foreign = any(not type(m).__module__.startswith(("squall.", "torch.", "timm.")) for m in model.modules())
        self.noise = DenseNoise() if foreign and self.device.type == "cpu" and not plan.compile else None
        self.graph: Graphed | None = None
        self.fast_net: Callable[[Tensor], Tensor] = self.net
        if plan.compile:
            # Where the whole step cannot be one CUDA graph, the compiler makes each pass one.
            mode = "reduce-overhead" if self.device.type == "cuda" and not plan.graph else "default"
            self.fast_net = torch.compile(self.net, mode=mode, dynamic=False)

    def __call__(self, images: Tensor) -> Tensor:
        return self.run(self.fast_net, self.barrage(images))

    def deployed(self, images: Tensor) -> Tensor:
        """The model as it will be saved, for validation. Uncompiled, so that batches may have any size."""
        return self.run(self.net, self.final_barrage(images))

    def run(self, net: Model, images: Tensor) -> Tensor:
        output = tuned(net, replace(self.plan, compile=False), images, self.noise)(images)  # type: ignore[arg-type]
        logits = as_logits(output, self.net, images)
        return logits.to(torch.float32, copy=True)  # a CUDA graph writes over its last output

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Eval mode, with no gradient for the weights, as an attack needs. The model is left in train mode."""
        self.switch(training=False)
        try:
            yield
        finally:
            self.switch(training=True)

    def switch(self, training: bool) -> None:
        self.model.train(training)
        for norm in self.fixed_norms:
            norm.eval()
        for block in self.fused_blocks:
            block.fused = not training
        for parameter in self.trainable:
            parameter.requires_grad_(training)

    def descend(self, loss_of: Callable[[Batch], Tensor], batch: Batch, optimizer: torch.optim.Optimizer) -> Tensor:
        """One step of `optimizer` down the whole process group's mean gradient. Returns this process's loss.

        Where memory is short, the gradient is added up over micro-batches.
        """
        parameters = [parameter for param_group in optimizer.param_groups for parameter in param_group["params"]]
        count = len(batch.images)

        def accumulate(first: slice) -> Tensor:
            if first.stop >= count and (graph := self.captured(loss_of, batch, parameters)):
                loss, *gradients = graph(*batch)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter.grad = gradient
                return loss
            # A gradient that the backward pass made may lie in a CUDA graph's memory, which the next one writes over.
            for parameter in parameters:
                parameter.grad = None if first.stop >= count else torch.zeros_like(parameter)
            losses = []
            for part in map(Batch._make, zip(*(column.split(first.stop) for column in batch), strict=True)):
                loss = loss_of(part) * (len(part.images) / count)
                loss.backward()
                losses.append(loss.detach())
            return torch.stack(losses).sum()

        loss, _ = self.micro_batches.next(accumulate, 0, count)
        self.group.average_gradients(parameters)
        if self.clip:
            nn.utils.clip_grad_norm_(parameters, self.clip)
        optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        return loss

    def captured(self, objective: Any, batch: Batch, parameters: list[Tensor]) -> Graphed | None:
        """If the plan has one, the CUDA graph from a batch to its loss and gradients, with the attack in it."""

        def step(*columns: Tensor) -> list[Any]:
            for parameter in parameters:
                parameter.grad = None
            (loss := objective(Batch(*columns))).backward()
            return [loss.detach(), *(parameter.grad for parameter in parameters)]

        if self.plan.graph and not self.graph:
            found = attempt(partial(Graphed, step, batch, [*self.model.buffers(), *objective.buffers()]))
            if isinstance(found, Exception):
                warnings.warn(f"a CUDA graph failed ({error_words(found)}); training goes on without", stacklevel=1)
                self.plan = replace(self.plan, graph=False)
            else:
                self.graph = found
        return self.graph
