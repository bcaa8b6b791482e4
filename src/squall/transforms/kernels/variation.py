"""Chambolle's iteration for total-variation denoising, and its transpose.

A volume is flat, with `strides` to the next column, row and, unless it is one plane, channel.
Bit `axis` of `inner` says whether a pixel has such a neighbour. A dual field has one row an axis, behind a margin of
zeros at least as long as the longest stride. An estimate has that margin at its end.
"""

import numpy as np

from squall.runtime.jit import helper, kernel

Strides = tuple[int, ...]


@helper
def _add_divergence(result: np.ndarray, base: np.ndarray, field: np.ndarray, strides: Strides) -> float:
    """Set `result` to `base` plus the divergence of `field`, and return the divergence's sum of squares."""
    margin, deep = field.shape[1] - len(base), len(strides) == 3
    x, y, z = field[0, margin:], field[1, margin:], field[-1, margin:]
    west, north, front = field[0, margin - 1 :], field[1, margin - strides[1] :], field[-1, margin - strides[-1] :]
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
def _update(
    dual: np.ndarray, estimate: np.ndarray, inner: np.ndarray, strides: Strides, weight: float, tape: np.ndarray | None
) -> float:
    """One step of the dual field, which `tape` gets a copy of. Returns the estimate's total variation."""
    real, margin, deep = dual.dtype.type, dual.shape[1] - len(inner), len(strides) == 3
    step, damping, one = real(0.5 / len(dual)), real(0.5 / len(dual) / weight), real(1)
    x, y, z = dual[0, margin:], dual[1, margin:], dual[-1, margin:]
    east, south, back = estimate[1:], estimate[strides[1] :], estimate[strides[-1] :]
    variation = real(0)
    for i in range(len(inner)):
        dx, dy, dz = _slopes(east[i], south[i], back[i], estimate[i], inner[i])
        norm = np.sqrt(dx * dx + dy * dy + dz * dz)
        shrink = one / (one + damping * norm)
        variation += norm
        x[i], y[i] = (x[i] - step * dx) * shrink, (y[i] - step * dy) * shrink
        if deep:
            z[i] = (z[i] - step * dz) * shrink
        if tape is not None:
            tape[0, i], tape[1, i] = x[i], y[i]
            if deep:
                tape[2, i] = z[i]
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
            energy += weights[v] * _update(duals[v], estimates[v], inner, strides, weights[v], None)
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
    inner: np.ndarray,
    strides: Strides,
    weight: float,
) -> None:
    """Take the gradients of an updated field, and of the estimate made from it, to the field and the slopes before.

    `state` is the updated field followed by the estimate that led to it. The slopes' gradient goes into `flow`.
    """
    real, margin, deep = flow.dtype.type, flow.shape[1] - len(inner), len(strides) == 3
    step, damping, one, tiny = real(0.5 / len(flow)), real(0.5 / len(flow) / weight), real(1), real(1e-12)
    x, y, z, here = state[0], state[1], state[-2], state[-1]
    gx, gy, gz = dual_grad[0], dual_grad[1], dual_grad[-1]
    fx, fy, fz = flow[0, margin:], flow[1, margin:], flow[-1, margin:]
    east, south, back = here[1:], here[strides[1] :], here[strides[-1] :]
    grad_east, grad_south, grad_back = grad[1:], grad[strides[1] :], grad[strides[-1] :]
    for i in range(len(inner)):
        dx, dy, dz = _slopes(east[i], south[i], back[i], here[i], inner[i])
        a, b, c = _slopes(grad_east[i], grad_south[i], grad_back[i], grad[i], inner[i])
        a, b = a + gx[i], b + gy[i]
        along = a * x[i] + b * y[i]
        if deep:
            c += gz[i]
            along += c * z[i]
        norm = np.sqrt(dx * dx + dy * dy + dz * dz) + tiny
        inverse = one / ((one + damping * norm) * norm)
        shrink, along = inverse * norm, inverse * damping * along
        gx[i], fx[i] = a * shrink, -step * a * shrink - along * dx
        gy[i], fy[i] = b * shrink, -step * b * shrink - along * dy
        if deep:
            gz[i], fz[i] = c * shrink, -step * c * shrink - along * dz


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
    flow, nothing = np.zeros(checkpoints.shape[1:], volumes.dtype), np.zeros(len(inner), volumes.dtype)
    for v in range(len(volumes)):
        count, dual = min(len(history), stops[v] - first), checkpoints[v].copy()
        for k in range(count):
            _add_divergence(history[k, -1], volumes[v], dual, strides)
            _update(dual, history[k, -1], inner, strides, weights[v], history[k])
        total, grad = totals[v], grads[v]
        for k in range(count - 1, -1, -1):
            _update_transposed(flow, dual_grads[v], grad, history[k], inner, strides, weights[v])
            _add_divergence(grad, nothing, flow, strides)
            for i in range(len(total)):
                total[i] += grad[i]
