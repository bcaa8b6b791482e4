"""Seam carving by dynamic programming: one program an image, with a row in its registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from squall.transforms import fused

WALL = tl.constexpr(1e30)


def surviving_columns(energy: Tensor, counts: Tensor, heights: Tensor) -> Tensor:
    """For each place in the carved `(N, H, W)` images, the column that its pixel came from. `energy` is used up."""
    n, height, width = energy.shape
    places = torch.arange(width, device=energy.device)
    kept, moves = places.repeat(n, height, 1), torch.empty_like(energy, dtype=torch.int8)
    fused.launch(
        carve, (n,), energy, kept, moves, counts, heights, height, width, BLOCK=max(triton.next_power_of_2(width), 32)
    )
    return kept.gather(2, torch.minimum(places, width - 1 - counts[:, None, None]).expand_as(kept))


@triton.jit
def carve(energy, kept, moves, counts, heights, height, width, BLOCK: tl.constexpr):
    image, columns = tl.program_id(0), tl.arange(0, BLOCK)
    start, rows = image.to(tl.int64) * height * width, tl.load(heights + image)
    for removed in range(tl.load(counts + image)):
        live = columns < width - removed
        cost = tl.zeros([BLOCK], tl.float32)
        for row in range(rows):
            places = start + row * width + columns
            left = tl.where(columns > 0, tl.gather(cost, tl.maximum(columns - 1, 0), 0), WALL)
            right = tl.where(columns < BLOCK - 1, tl.gather(cost, tl.minimum(columns + 1, BLOCK - 1), 0), WALL)
            # Toward the cheapest of the three pixels above, the leftmost among equals.
            move = tl.where(left <= tl.minimum(cost, right), -1, tl.where(right < cost, 1, 0))
            tl.store(moves + places, move.to(tl.int8), live)
            cost = tl.where(live, tl.load(energy + places, live) + tl.minimum(tl.minimum(left, cost), right), WALL)
        tl.debug_barrier()

        column = tl.argmin(cost, 0)
        for step in range(rows):
            first = start + (rows - 1 - step) * width
            after = (columns >= column) & (columns < width - removed - 1)
            later_energy, later_kept = (
                tl.load(energy + first + columns + 1, after),
                tl.load(kept + first + columns + 1, after),
            )
            move = tl.load(moves + first + column)
            tl.debug_barrier()  # every thread has read its neighbour before any writes
            tl.store(energy + first + columns, later_energy, after)
            tl.store(kept + first + columns, later_kept, after)
            column = tl.minimum(tl.maximum(column + move.to(tl.int32), 0), width - 1)
        tl.debug_barrier()
