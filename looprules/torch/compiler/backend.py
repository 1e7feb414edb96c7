"""The entry point of `torch.compile(model, backend="looprules")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._functorch import config as autograd_config
from torch._guards import TracingContext

from looprules.torch.compiler.attention import keep_attention_whole
from looprules.torch.compiler.compiled_graph import CompiledGraph
from looprules.torch.compiler.decompositions import decompositions
from looprules.torch.compiler.graph_cache import cached
from looprules.torch.compiler.options import Options
from looprules.torch.compiler.plan import left_to_pytorch, plan_graph


def compile_module(
    module: Any,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    chosen = Options.of(mode, options)

    def compile_graph(graph: Any, _: Sequence[Any]) -> Any:
        try:
            return CompiledGraph(plan_graph(graph, library=chosen.library), chosen)
        except Exception as error:
            if chosen.strict:
                raise
            return CompiledGraph(left_to_pytorch(graph, repr(error)), chosen)

    # We overwrite no saved tensor, and donating them would make `retain_graph=True` fail.
    with autograd_config.patch(donated_buffer=False):
        return cached(
            module, example_inputs, chosen, lambda: through_autograd(module, example_inputs, compile_graph)
        )


def through_autograd(module: Any, example_inputs: Sequence[Any], compile_graph: Callable[..., Any]) -> Any:
    """Has AOTAutograd make pure ATen graphs of Dynamo's, forward and backward, and `compile_graph` compile them."""
    # These are slow to import, and a graph from the cache needs neither.
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def donating_nothing(graph: Any, inputs: Sequence[Any]) -> Any:
        # Left as None, a backward that was lowered ahead of its call is taken to have donations.
        TracingContext.get().fw_metadata.bw_donated_idxs = []
        return compile_graph(graph, inputs)

    keep_attention_whole(module)
    backend = aot_autograd(
        fw_compiler=donating_nothing,
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )
    return backend(module, example_inputs)
