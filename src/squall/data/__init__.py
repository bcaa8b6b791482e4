"""Labelled images from files, tensors and loaders."""

from squall.data.batches import Batches, Chunk
from squall.data.bundled import digits
from squall.data.imageset import ImageSet
from squall.data.opening import open_data
from squall.data.pixels import read_image
from squall.data.resize import Resize

__all__ = ["Batches", "Chunk", "ImageSet", "Resize", "digits", "open_data", "read_image"]
