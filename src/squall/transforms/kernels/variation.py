"""Chambolle's iteration for total-variation denoising, and its transpose.

A volume is flat, with `strides` to the next column, row and channel; the last is 0 if the volume is one plane.
Bit `axis` of `inner` says whether a pixel has such a neighbour. A dual field has one row an axis, behind a margin of
zeros as long as the longest stride. An estimate has that margin at its end.
"""

import numpy as np

from squall.transforms.kernels import kernel

Strides = tuple[int, int, int]


@kernel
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


@kernel
def _slope(ahead: float, here: float, present: int) -> float:
    return ahead - here if present else here - here


@kernel
def _update(dual: np.ndarray, estimate: np.ndarray, inner: np.ndarray, strides: Strides, weight: float) -> float:
    """One step of the dual field. Returns the estimate's total variation."""
    real, margin, deep = dual.dtype.type, dual.shape[1] - len(inner), strides[2] > 0
    step, damping, one = real(0.5 / len(dual)), real(0.5 / len(dual) / weight), real(1)
    x, y, z = dual[0, margin:], dual[1, margin:], dual[-1, margin:]
    east, south, back = estimate[1:], estimate[strides[1] :], estimate[strides[2] :]
    variation = real(0)
    for i in range(len(inner)):
        here, axes = estimate[i], inner[i]
        dx, dy, dz = _slope(east[i], here, axes & 1), _slope(south[i], here, axes & 2), _slope(back[i], here, axes & 4)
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


@kernel
def _update_transposed(
    flow: np.ndarray,
    dual_grad: np.ndarray,
    grad: np.ndarray,
    estimate: np.ndarray,
    updated: np.ndarray,
    inner: np.ndarray,
    strides: Strides,
    weight: float,
) -> None:
    """Take `grad`, of the estimate made from the `updated` field, back to the field before and to the slopes (`flow`)."""
    real, margin, deep = flow.dtype.type, flow.shape[1] - len(inner), strides[2] > 0
    step, damping, one, tiny = real(0.5 / len(flow)), real(0.5 / len(flow) / weight), real(1), real(1e-12)
    for axis in range(len(flow)):
        total, ahead, bit = dual_grad[axis], grad[strides[axis] :], np.uint8(1 << axis)
        for i in range(len(inner)):
            total[i] += _slope(ahead[i], grad[i], inner[i] & bit)

    x, y, z = updated[0, margin:], updated[1, margin:], updated[-1, margin:]
    gx, gy, gz = dual_grad[0], dual_grad[1], dual_grad[-1]
    fx, fy, fz = flow[0, margin:], flow[1, margin:], flow[-1, margin:]
    east, south, back = estimate[1:], estimate[strides[1] :], estimate[strides[2] :]
    for i in range(len(inner)):
        here, axes = estimate[i], inner[i]
        dx, dy, dz = _slope(east[i], here, axes & 1), _slope(south[i], here, axes & 2), _slope(back[i], here, axes & 4)
        norm = np.sqrt(dx * dx + dy * dy + dz * dz)
        shrink = one / (one + damping * norm)
        qx, qy, qz = gx[i] * shrink, gy[i] * shrink, gz[i] * shrink if deep else real(0)
        along = damping * (qx * x[i] + qy * y[i] + qz * z[i]) / (norm + tiny)
        gx[i], fx[i] = qx, -step * qx - along * dx
        gy[i], fy[i] = qy, -step * qy - along * dy
        if deep:
            gz[i], fz[i] = qz, -step * qz - along * dz


@kernel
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
    axes = checkpoints.shape[1]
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
            _update_transposed(
                flow, dual_grads[v], grad, history[k, axes], history[k, :axes], inner, strides, weights[v]
            )
            _add_divergence(grad, nothing, flow, strides)
            for i in range(len(total)):
                total[i] += grad[i]
