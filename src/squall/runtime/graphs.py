"""CUDA graphs. A small network leaves a GPU waiting for its kernels' launches, which a graph makes all at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from squall.runtime.seeding import preserved

# The first call compiles, and chooses cuDNN's kernels. Neither can happen while a graph is captured.
WARM_UP_CALLS = 2


class Graphed:
    """`function`, captured once for inputs like `example` and replayed on every call, with fresh draws.

    It must never wait for the device, nor depend on anything that Python decides anew. Each call writes over the
    outputs of the last.

    Args:
        changes: The tensors that `function` changes in place. Capturing leaves them, and the generators, as they were.
    """

    def __init__(
        self, function: Callable[..., list[Tensor]], example: Sequence[Tensor], changes: Sequence[Tensor]
    ) -> None:
        self.inputs, self.graph = [tensor.clone() for tensor in example], torch.cuda.CUDAGraph()
        before = [tensor.clone() for tensor in changes]
        with torch.cuda.device_of(example[0]), preserved():
            (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):
                    for _ in range(WARM_UP_CALLS):
                        function(*self.inputs)
                # Other threads, such as a loader's and NCCL's, may go on using the device.
                with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                    self.outputs = function(*self.inputs)
            finally:
                torch.cuda.current_stream().wait_stream(stream)
                for tensor, value in zip(changes, before, strict=True):
                    tensor.copy_(value)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for place, tensor in zip(self.inputs, inputs, strict=True):
            place.copy_(tensor)
        self.graph.replay()
        return self.outputs
