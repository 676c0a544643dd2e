"""Run the training steps of several arms on one batch, as concurrent CUDA graphs or eagerly."""

from collections.abc import Callable

import torch

HAS_CUDA = torch.cuda.device_count() > 0  # Unlike is_available, this permits a later fork.
DEVICE = "cuda" if HAS_CUDA else "cpu"
HAS_BFLOAT16 = HAS_CUDA or torch.cpu._is_avx512_bf16_supported()
STREAM_COUNT = 8


def capture_steps(steps: list[Callable[[], None]]) -> Callable[[], None]:
    """Return a function that runs every step once. Each step must have been run before."""
    if not HAS_CUDA:
        return lambda: [step() for step in steps]
    streams = [torch.cuda.Stream() for _ in range(STREAM_COUNT)]
    graphs = [(torch.cuda.CUDAGraph(), streams[i % STREAM_COUNT]) for i in range(len(steps))]
    torch.cuda.synchronize()
    for step, (graph, stream) in zip(steps, graphs, strict=True):
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="relaxed")
            step()
            graph.capture_end()

    def replay_graphs() -> None:
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for graph, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    return replay_graphs
