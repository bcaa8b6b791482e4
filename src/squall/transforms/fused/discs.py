"""Counts and sums over the disc around each pixel of padded `(P, H, W)` planes. Each pixel is one thread's alone."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from squall.transforms import fused

BLOCK = 512


def run(kernel: Any, margin: int, radii: Tensor, *planes: Tensor) -> None:
    count, tall, wide = planes[0].shape
    blocks = triton.cdiv((tall - 2 * margin) * (wide - 2 * margin), BLOCK)
    fused.launch(kernel, (count * blocks,), radii, *planes, blocks, tall, wide, margin, BLOCK=BLOCK)


@triton.jit
def locate(blocks, tall, wide, margin, BLOCK: tl.constexpr):
    """This program's plane, the places of its pixels, and which of them exist."""
    plane, width = tl.program_id(0) // blocks, wide - 2 * margin
    pixels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    places = plane.to(tl.int64) * tall * wide + (pixels // width + margin) * wide + pixels % width + margin
    return plane, places, pixels < (tall - 2 * margin) * width


@triton.jit
def count_below(levels, present, radius, wide, bound):
    count = tl.zeros_like(bound)
    for down in range(-radius, radius + 1):
        for across in range(-radius, radius + 1):
            if down * down + across * across <= radius * radius:
                count += (tl.load(levels + down * wide + across, present) < bound).to(tl.int32)
    return count


@triton.jit
def medians(radii, levels, results, blocks, tall, wide, margin, BLOCK: tl.constexpr):
    plane, places, present = locate(blocks, tall, wide, margin, BLOCK)
    radius, found = tl.load(radii + plane), tl.zeros([BLOCK], tl.int32)
    half = count_below(levels + places, present, radius, wide, found + 256) // 2
    for bit in range(8):
        trial = found + (128 >> bit)
        found = tl.where(count_below(levels + places, present, radius, wide, trial) <= half, trial, found)
    tl.store(results + places, found.to(tl.int16), present)


@triton.jit
def window_sums(radii, levels, lows, widths, counts, totals, blocks, tall, wide, margin, BLOCK: tl.constexpr):
    plane, places, present = locate(blocks, tall, wide, margin, BLOCK)
    radius, width, low = tl.load(radii + plane), tl.load(widths + plane), tl.load(lows + places, present).to(tl.int32)
    count, total = tl.zeros_like(low), tl.zeros_like(low)
    for down in range(-radius, radius + 1):
        for across in range(-radius, radius + 1):
            if down * down + across * across <= radius * radius:
                rise = tl.load(levels + places + down * wide + across, present) - low
                member = (rise >= 0) & (rise < width)
                count += member.to(tl.int32)
                total += tl.where(member, rise, 0)
    tl.store(counts + places, count.to(tl.float32), present)
    tl.store(totals + places, total.to(tl.float32), present)


@triton.jit
def spread(radii, levels, lows, widths, shares, totals, blocks, tall, wide, margin, BLOCK: tl.constexpr):
    plane, places, present = locate(blocks, tall, wide, margin, BLOCK)
    radius, width, level = tl.load(radii + plane), tl.load(widths + plane), tl.load(levels + places, present)
    total = tl.zeros([BLOCK], tl.float32)
    for down in range(-radius, radius + 1):
        for across in range(-radius, radius + 1):
            if down * down + across * across <= radius * radius:
                near = places + down * wide + across
                rise = level - tl.load(lows + near, present)
                total += tl.where((rise >= 0) & (rise < width), tl.load(shares + near, present), 0.0)
    tl.store(totals + places, total, present)
