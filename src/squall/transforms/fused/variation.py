"""Chambolle's iteration and its transpose: one program a volume, which stops when its own energy settles.

A volume is flat. A field is `AXES` such rows: along its columns, its rows and, unless it is one plane, its channels. A
barrier follows each sweep, since the next one reads its neighbours' results.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from squall.transforms import fused

# The pixels of one step of a sweep, and the warps that share them.
BLOCK, WARPS = 2048, 16


def denoise(
    volumes: Tensor, weights: Tensor, iterations: int, segment: int, tolerance: float, keep: bool
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The denoised `(N, D, H, W)` volumes and, with `keep`, the function that takes their gradient back."""
    n, depth, height, width = volumes.shape
    length, axes = depth * height * width, 3 if depth > 1 else 2
    sizes, constants = (length, height, width), {"AXES": axes, "SEGMENT": segment, "BLOCK": BLOCK, "num_warps": WARPS}
    slots = iterations // segment + 1 if keep else 0
    duals, estimates = volumes.new_zeros(n, 1 + slots, axes, length), torch.zeros_like(volumes)
    stops = volumes.new_zeros(n, dtype=torch.int32)
    fused.launch(
        advance, (n,), volumes, weights, duals, estimates, stops, slots, iterations, tolerance, *sizes, **constants
    )

    def pull_back(grad: Tensor) -> Tensor:
        totals, grads = (grad.clone(memory_format=torch.contiguous_format) for _ in range(2))
        history, fields = volumes.new_empty(n, segment, axes + 1, length), volumes.new_zeros(n, 2, axes, length)
        fused.launch(
            retreat, (n,), volumes, weights, duals, stops, history, fields, grads, totals, slots, *sizes, **constants
        )
        return totals

    return estimates, pull_back


@triton.jit
def divergence(field, i, length, height, width, AXES: tl.constexpr):
    """A field is zero at each far edge, so a step back over a near edge finds zero."""
    there = i < length
    change = tl.load(field + i - 1, there & (i >= 1), 0.0) - tl.load(field + i, there, 0.0)
    field += length
    change += tl.load(field + i - width, there & (i >= width), 0.0) - tl.load(field + i, there, 0.0)
    if AXES == 3:
        field += length
        change += tl.load(field + i - height * width, there & (i >= height * width), 0.0) - tl.load(
            field + i, there, 0.0
        )
    return change


@triton.jit
def slope(values, i, here, stride, present):
    return tl.where(present, tl.load(values + i + stride, present, 0.0) - here, 0.0)


@triton.jit
def slopes(values, i, length, height, width):
    there = i < length
    here = tl.load(values + i, there, 0.0)
    across = slope(values, i, here, 1, there & (i % width < width - 1))
    down = slope(values, i, here, width, there & (i // width % height < height - 1))
    return across, down, slope(values, i, here, height * width, i + height * width < length)


@triton.jit
def iterate(volume, dual, estimate, updated, weight, length, height, width, AXES: tl.constexpr, BLOCK: tl.constexpr):
    """Write the `estimate` that `dual` gives, and the field `updated` by one step. Returns the estimate's energy."""
    energy, step = tl.zeros([BLOCK], tl.float32), 0.5 / AXES
    for first in range(0, length, BLOCK):
        i = first + tl.arange(0, BLOCK)
        change = divergence(dual, i, length, height, width, AXES)
        tl.store(estimate + i, tl.load(volume + i, i < length) + change, i < length)
        energy += change * change
    tl.debug_barrier()
    for first in range(0, length, BLOCK):
        i = first + tl.arange(0, BLOCK)
        dx, dy, dz = slopes(estimate, i, length, height, width)
        norm, there = tl.sqrt(dx * dx + dy * dy + dz * dz), i < length
        shrink = 1 / (1 + step / weight * norm)
        energy += weight * norm
        tl.store(updated + i, (tl.load(dual + i, there) - step * dx) * shrink, there)
        tl.store(updated + length + i, (tl.load(dual + length + i, there) - step * dy) * shrink, there)
        if AXES == 3:
            tl.store(updated + 2 * length + i, (tl.load(dual + 2 * length + i, there) - step * dz) * shrink, there)
    tl.debug_barrier()
    return tl.sum(energy, 0)


@triton.jit
def advance(
    volumes, weights, duals, estimates, stops, slots, iterations, tolerance, length, height, width,
    AXES: tl.constexpr, SEGMENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`duals` holds the current field, and then that at the start of each segment, if there are `slots` for them."""
    v = tl.program_id(0).to(tl.int64)
    weight, size = tl.load(weights + v), tl.cast(length, tl.int64) * AXES
    volume, estimate, current = volumes + v * length, estimates + v * length, duals + v * (1 + slots) * size
    first = iterate(volume, current, estimate, current, weight, length, height, width, AXES, BLOCK)
    latest, done, running = first, tl.full([], 0, tl.int32), tl.full([], True, tl.int1)
    while running:
        done += 1
        source = current + tl.where((slots > 0) & (done % SEGMENT == 0), 1 + done // SEGMENT, 0) * size
        target = current + tl.where((slots > 0) & ((done + 1) % SEGMENT == 0), 1 + (done + 1) // SEGMENT, 0) * size
        energy = iterate(volume, source, estimate, target, weight, length, height, width, AXES, BLOCK)
        running = (tl.abs(latest - energy) > tolerance * first) & (done < iterations)
        latest = energy
    tl.store(stops + v, done)


@triton.jit
def transpose(
    state, dual_grad, flow, grad, total, weight, length, height, width, AXES: tl.constexpr, BLOCK: tl.constexpr
):
    """Take `grad` and `dual_grad` back through the update that `state` records: its field, and the estimate before."""
    step = 0.5 / AXES
    for first in range(0, length, BLOCK):
        i = first + tl.arange(0, BLOCK)
        there = i < length
        dx, dy, dz = slopes(state + AXES * length, i, length, height, width)
        a, b, c = slopes(grad, i, length, height, width)
        a += tl.load(dual_grad + i, there, 0.0)
        b += tl.load(dual_grad + length + i, there, 0.0)
        along = a * tl.load(state + i, there, 0.0) + b * tl.load(state + length + i, there, 0.0)
        if AXES == 3:
            c += tl.load(dual_grad + 2 * length + i, there, 0.0)
            along += c * tl.load(state + 2 * length + i, there, 0.0)
        norm = tl.sqrt(dx * dx + dy * dy + dz * dz) + 1e-12
        shrink = 1 / (1 + step / weight * norm)
        along *= shrink / norm * step / weight
        tl.store(dual_grad + i, a * shrink, there)
        tl.store(flow + i, -step * a * shrink - along * dx, there)
        tl.store(dual_grad + length + i, b * shrink, there)
        tl.store(flow + length + i, -step * b * shrink - along * dy, there)
        if AXES == 3:
            tl.store(dual_grad + 2 * length + i, c * shrink, there)
            tl.store(flow + 2 * length + i, -step * c * shrink - along * dz, there)
    tl.debug_barrier()
    for first in range(0, length, BLOCK):
        i = first + tl.arange(0, BLOCK)
        change = divergence(flow, i, length, height, width, AXES)
        tl.store(grad + i, change, i < length)
        tl.store(total + i, tl.load(total + i, i < length) + change, i < length)
    tl.debug_barrier()


@triton.jit
def retreat(
    volumes, weights, duals, stops, histories, fields, grads, totals, slots, length, height, width,
    AXES: tl.constexpr, SEGMENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Run each segment again from its stored field, the last first, and take the gradient back through it."""
    v = tl.program_id(0).to(tl.int64)
    weight, stop, size = tl.load(weights + v), tl.load(stops + v), tl.cast(length, tl.int64) * AXES
    history, dual_grad = histories + v * SEGMENT * (size + length), fields + v * 2 * size
    segments = tl.cdiv(stop, SEGMENT)
    for behind in range(segments):
        segment = segments - 1 - behind
        count, dual = tl.minimum(SEGMENT, stop - segment * SEGMENT), duals + (v * (1 + slots) + 1 + segment) * size
        for k in range(count):
            state = history + k * (size + length)
            iterate(volumes + v * length, dual, state + size, state, weight, length, height, width, AXES, BLOCK)
            dual = state
        for k in range(count):
            transpose(
                history + (count - 1 - k) * (size + length), dual_grad, dual_grad + size, grads + v * length,
                totals + v * length, weight, length, height, width, AXES, BLOCK,
            )  # fmt: skip
