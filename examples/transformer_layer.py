"""Swaps looprules kernels into a transformer layer, checks its output, and times it.

    python examples/transformer_layer.py

It needs PyTorch. Without a GPU it checks a small layer on the cpu back end, and times nothing.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from looprules import ops
from looprules.torch import custom_op

EPS = 1e-5
HEAD_WIDTH = 64


class Operators(NamedTuple):
    """The parts of the layer that lie between its matrix products."""

    rms_norm: Callable
    rope: Callable
    add_rms_norm: Callable
    silu_mul: Callable


def torch_operators():
    def rms_norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, EPS)

    def rope(x, cos, sin):
        (low, high), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

    def add_rms_norm(x, residual, weight):
        total = x + residual
        return rms_norm(total, weight), total

    return Operators(rms_norm, rope, add_rms_norm, lambda gate, up: F.silu(gate) * up)


def looprules_operators(width, hidden, dtype):
    """The number of tokens is left symbolic, so these serve any length."""
    return Operators(
        custom_op(ops.rms_norm(length=width, dtype=dtype, eps=EPS)),
        custom_op(ops.rope(heads=width // HEAD_WIDTH, dtype=dtype, width=HEAD_WIDTH)),
        custom_op(ops.add_rms_norm(length=width, dtype=dtype, eps=EPS)),
        custom_op(ops.silu_mul(length=hidden, dtype=dtype)),
    )


class Layer(nn.Module):
    """A decoder layer with RMS norms, rotary embeddings and a gated feed-forward part."""

    def __init__(self, width, hidden):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        self.before, self.after = (nn.Parameter(torch.rand(width) + 0.5) for _ in range(2))

    def forward(self, x, cos, sin, use):
        normal = use.rms_norm(x, self.before)
        q, k, v = (project(normal).unflatten(1, (-1, HEAD_WIDTH)) for project in (self.q, self.k, self.v))
        heads = [t.transpose(0, 1)[None] for t in (use.rope(q, cos, sin), use.rope(k, cos, sin), v)]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1).flatten(1)
        normal, x = use.add_rms_norm(self.out(mixed), x, self.after)
        return x + self.down(use.silu_mul(self.gate(normal), self.up(normal)))


def on_a_side_stream(run):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = run()
    torch.cuda.current_stream().wait_stream(side)
    return result


def as_graph(run):
    """A function that replays `run` from a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay():
        graph.replay()
        return result

    return replay


def microseconds(run, calls=20):
    samples = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / calls)
    return statistics.median(samples)


@torch.no_grad()
def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4096 if on_gpu else 6)
    parser.add_argument("--heads", type=int, default=32 if on_gpu else 2)
    options = parser.parse_args()
    width = options.heads * HEAD_WIDTH
    hidden, device = width * 11 // 4, "cuda" if on_gpu else "cpu"

    torch.manual_seed(0)
    layer = Layer(width, hidden).to(device, torch.float16)
    x = torch.randn(options.tokens, width, device=device, dtype=torch.float16)
    angles = torch.outer(torch.arange(options.tokens), 1e4 ** -torch.linspace(0, 1, HEAD_WIDTH // 2))
    cos, sin = angles.cos().to(device), angles.sin().to(device)
    theirs, ours = torch_operators(), looprules_operators(width, hidden, "float16")
    expected = layer(x, cos, sin, theirs)

    def check(result):
        torch.testing.assert_close(result, expected, rtol=2e-2, atol=2e-2)

    check(layer(x, cos, sin, ours))
    if not on_gpu:
        print("There is no GPU. On the cpu back end, the layer's output matches PyTorch's.")
        return

    compiled = torch.compile(layer, fullgraph=True)
    contenders = {
        "eager": lambda: layer(x, cos, sin, theirs),
        "torch.compile": lambda: compiled(x, cos, sin, theirs),
        "looprules": lambda: layer(x, cos, sin, ours),
        "looprules in torch.compile": lambda: compiled(x, cos, sin, ours),
    }
    print(f"{torch.cuda.get_device_name()}, {options.tokens} tokens of width {width}, float16")
    print(f"{'microseconds for a layer':28}{'called':>10}{'in a graph':>12}")
    for name, run in contenders.items():
        check(on_a_side_stream(run))
        replay = as_graph(run)
        check(replay())
        print(f"{name:28}{microseconds(run):10.0f}{microseconds(replay):12.0f}")
    print("Every output matches PyTorch's, on a side stream and from a graph.")


if __name__ == "__main__":
    main()
