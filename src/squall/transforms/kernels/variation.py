"""Chambolle's iteration for total-variation denoising, and its transpose.

A volume is flat, with `strides` to the next column, row and channel; the last is 0 if the volume is one plane.
Bit `axis` of `inner` says whether a pixel has such a neighbour. A dual field has one row an axis, behind a margin of
zeros as long as the longest stride. An estimate has that margin at its end.
"""

import numpy as np

from squall.transforms.kernels import helper, kernel

BLOCK = 1024  # Pixels at a time, so that the factors that the axes share stay in the first-level cache.
Strides = tuple[int, int, int]


@helper
def _add_divergence(result: np.ndarray, base: np.ndarray, field: np.ndarray, strides: Strides) -> float:
    """Set `result` to `base` plus the divergence of `field`, and return the divergence's sum of squares."""
    margin, deep = field.shape[1] - len(base), strides[2] > 0
    x, y, z = field[0, margin:], field[1, margin:], field[-1, margin:]
    west, north, front = field[0, margin - 1 :], field[1, margin - strides[1] :], field[-1, margin - strides[2] :]
    energy = base.dtype.type(0)
    for i in range(len(base)):
        change = (west[i] - x[i]) + (north[i] - y[i])
        if deep:
            change += front[i] - z[i]
        result[i] = base[i] + change
        energy += change * change
    return energy


@helper
def _slope(ahead: float, here: float, present: int) -> float:
    return ahead - here if present else here - here


@helper
def _slopes(east: float, south: float, back: float, here: float, axes: int) -> tuple[float, float, float]:
    return _slope(east, here, axes & 1), _slope(south, here, axes & 2), _slope(back, here, axes & 4)


@helper
def _update(dual: np.ndarray, estimate: np.ndarray, inner: np.ndarray, strides: Strides, weight: float) -> float:
    """One step of the dual field. Returns the estimate's total variation."""
    real, margin, deep = dual.dtype.type, dual.shape[1] - len(inner), strides[2] > 0
    step, damping, one = real(0.5 / len(dual)), real(0.5 / len(dual) / weight), real(1)
    x, y, z = dual[0, margin:], dual[1, margin:], dual[-1, margin:]
    east, south, back = estimate[1:], estimate[strides[1] :], estimate[strides[2] :]
    variation = real(0)
    for i in range(len(inner)):
        dx, dy, dz = _slopes(east[i], south[i], back[i], estimate[i], inner[i])
        norm = np.sqrt(dx * dx + dy * dy + dz * dz)
        shrink = one / (one + damping * norm)
        variation += norm
        x[i] = (x[i] - step * dx) * shrink
        y[i] = (y[i] - step * dy) * shrink
        if deep:
            z[i] = (z[i] - step * dz) * shrink
    return variation


@kernel
def advance(
    volumes: np.ndarray,
    duals: np.ndarray,
    estimates: np.ndarray,
    energies: np.ndarray,
    stops: np.ndarray,
    inner: np.ndarray,
    strides: Strides,
    weights: np.ndarray,
    first: int,
    count: int,
    tolerance: float,
) -> None:
    """Run `count` iterations from number `first`. A volume whose energy settles gets that iteration as its stop.

    `energies` holds each volume's first and latest energy.
    """
    for v in range(len(volumes)):
        for iteration in range(first, min(first + count, stops[v] + 1)):
            energy = _add_divergence(estimates[v], volumes[v], duals[v], strides)
            energy += weights[v] * _update(duals[v], estimates[v], inner, strides, weights[v])
            if iteration == 0:
                energies[v, 0] = energy
            elif abs(energies[v, 1] - energy) <= tolerance * energies[v, 0]:
                stops[v] = iteration
                break
            energies[v, 1] = energy


@helper
def _update_transposed(
    flow: np.ndarray,
    dual_grad: np.ndarray,
    grad: np.ndarray,
    state: np.ndarray,
    factors: np.ndarray,
    inner: np.ndarray,
    strides: Strides,
    weight: float,
) -> None:
    """Take the gradients of an updated field, and of the estimate made from it, to the field and the slopes before.

    `state` is the updated field followed by the estimate that led to it. The slopes' gradient goes into `flow`.
    """
    real, margin, last = flow.dtype.type, flow.shape[1] - len(inner), len(flow) - 1
    step, damping, one, tiny = real(0.5 / len(flow)), real(0.5 / len(flow) / weight), real(1), real(1e-12)
    shrinks, alongs = factors[0], factors[1]
    for start in range(0, len(inner), BLOCK):
        axes, here, own = inner[start : start + BLOCK], state[-1, start:], grad[start:]
        for axis in range(len(flow)):
            total, ahead, bit = dual_grad[axis, start:], own[strides[axis] :], np.uint8(1 << axis)
            for i in range(len(axes)):
                total[i] += _slope(ahead[i], own[i], axes[i] & bit)

        x, y, z = state[0, margin + start :], state[1, margin + start :], state[last, margin + start :]
        gx, gy, gz = dual_grad[0, start:], dual_grad[1, start:], dual_grad[last, start:]
        east, south, back, third = here[1:], here[strides[1] :], here[strides[2] :], real(last - 1)
        for i in range(len(axes)):
            dx, dy, dz = _slopes(east[i], south[i], back[i], here[i], axes[i])
            norm = np.sqrt(dx * dx + dy * dy + dz * dz) + tiny
            inverse = one / ((one + damping * norm) * norm)
            shrinks[i] = inverse * norm
            alongs[i] = inverse * damping * (gx[i] * x[i] + gy[i] * y[i] + gz[i] * z[i] * third)

        for axis in range(len(flow)):
            total, result = dual_grad[axis, start:], flow[axis, margin + start :]
            ahead, bit = here[strides[axis] :], np.uint8(1 << axis)
            for i in range(len(axes)):
                shrunk = total[i] * shrinks[i]
                total[i], result[i] = shrunk, -step * shrunk - alongs[i] * _slope(ahead[i], here[i], axes[i] & bit)


@helper
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for axis in range(len(source)):
        for i in range(source.shape[1]):
            target[axis, i] = source[axis, i]


@kernel
def pull_back(
    totals: np.ndarray,
    volumes: np.ndarray,
    checkpoints: np.ndarray,
    history: np.ndarray,
    stops: np.ndarray,
    inner: np.ndarray,
    strides: Strides,
    weights: np.ndarray,
    grads: np.ndarray,
    dual_grads: np.ndarray,
    first: int,
) -> None:
    """Add to `totals` the gradient through the iterations from number `first` that `history` has room for.

    They are run again from `checkpoints`, the dual fields at `first`. `grads` and `dual_grads` carry the gradients of
    the estimate and of the field from the later iterations to the earlier ones.
    """
    axes, factors = checkpoints.shape[1], np.empty((2, BLOCK), volumes.dtype)
    flow, nothing = np.zeros(checkpoints.shape[1:], volumes.dtype), np.zeros(len(inner), volumes.dtype)
    for v in range(len(volumes)):
        count = min(len(history), stops[v] - first)
        for k in range(count):
            dual, estimate = history[k, :axes], history[k, axes]
            _copy(dual, history[k - 1, :axes] if k else checkpoints[v])
            _add_divergence(estimate, volumes[v], dual, strides)
            _update(dual, estimate, inner, strides, weights[v])
        total, grad = totals[v], grads[v]
        for k in range(count - 1, -1, -1):
            _update_transposed(flow, dual_grads[v], grad, history[k], factors, inner, strides, weights[v])
            _add_divergence(grad, nothing, flow, strides)
            for i in range(len(total)):
                total[i] += grad[i]
