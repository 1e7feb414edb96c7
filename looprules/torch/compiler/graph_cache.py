"""Lets a second process skip AOTAutograd and the lowering.

AOTAutograd's cache keeps our graphs, and checks their guards. But to make its key it imports Inductor's code
generators and hashes all of PyTorch and Triton, which takes longer than all else that we do. So an entry that needs
no guards is also kept in our own cache, under a key that is quick to make.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._functorch._aot_autograd.autograd_cache import (
    check_cacheable,
    should_use_local_autograd_cache,
)
from torch._guards import TracingContext

from looprules.driver.program_cache import SOURCE_DIGEST
from looprules.runtime import disk_cache
from looprules.torch.compiler.options import Options

FOLDER = "graphs"
# An entry is written once the backward graph is lowered, which must then happen under these settings.
_SETTINGS = dict.fromkeys(
    ("force_autograd_cache", "bundled_autograd_cache", "force_non_lazy_backward_lowering"), True
)
# What one of a graph's inputs tells a tracer.
_TRAITS = ("shape", "dtype", "device", "requires_grad", "is_leaf")
_METHODS = ("stride", "storage_offset", "is_conj", "is_neg", "is_inference", "_is_view")


def cached(module: Any, inputs: Sequence[Any], options: Options, compile_module: Callable[[], Any]) -> Any:
    """What `compile_module` gives, for Dynamo's graph `module`."""
    tag = f"{torch.compiler.config.cache_key_tag} looprules {SOURCE_DIGEST} {options} {_modes()} {_aliases(inputs)}"
    with torch.compiler.config.patch(cache_key_tag=tag), autograd_config.patch(_SETTINGS):
        path = None
        # As in AOTAutograd's own cache, which logs the reason, a graph that cannot be kept or loaded is compiled.
        with suppress(Exception):
            check_cacheable(module)
            path = _path(module, inputs, tag) if _is_plain(module, inputs) else None
            if path and (entry := disk_cache.read(path)):
                return deserialize_bundled_cache_entry(pickle.loads(entry))
        compiled = compile_module()
        if path:
            with suppress(Exception):
                disk_cache.write(path, pickle.dumps(compiled.serialize()))
        return compiled


def _modes() -> list[Any]:
    """The settings that decide which ATen operators a call is traced to, and that PyTorch's key may lack."""
    backends = torch.backends
    return [
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")],
        [getattr(backends.cuda, f"{x}_sdp_enabled")() for x in ("flash", "mem_efficient", "math", "cudnn")],
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
    ]


def _aliases(inputs: Sequence[Any]) -> list[tuple[int, int, int, int]]:
    """Each input that shares memory with an earlier one: a write to either is traced as a write to both."""
    first: dict[int, int] = {}
    owners = {
        i: first.setdefault(x.untyped_storage()._cdata, i)
        for i, x in enumerate(inputs)
        if isinstance(x, torch.Tensor) and torch._C._has_storage(x)
    }
    return [
        (i, j, inputs[i].storage_offset(), inputs[j].storage_offset()) for i, j in owners.items() if i != j
    ]


def _is_plain(module: Any, inputs: Sequence[Any]) -> bool:
    """Whether the graph's code and its inputs' types say all that it does, at sizes that are constant."""
    return (
        should_use_local_autograd_cache()
        and not torch._dynamo.config.caching_precompile  # It collects its entries from AOTAutograd's cache.
        and not TracingContext.get().fake_mode.shape_env.var_to_range
        and all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided for x in inputs)
        and not _aliases(inputs)
        and not list(module.children())
        and not any(map(_has_more_than_its_code, module.graph.nodes))
    )


def _has_more_than_its_code(node: Any) -> bool:
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        # A user's operator may be traced into a kernel whose source can change.
        return not str(node.target).startswith("aten.")
    return (
        node.op == "get_attr"
        or isinstance(node.target, torch._ops.HigherOrderOperator)
        or bool(node.meta.get("custom") or node.meta.get("is_wrapped"))
    )


def _path(module: Any, inputs: Sequence[Any], tag: str) -> Path:
    gpus = sorted({x.device.index for x in inputs if x.is_cuda})
    key = [
        tag,
        torch.__version__,
        torch.version.git_version,
        [torch.cuda.get_device_name(gpu) for gpu in gpus],
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        autograd_config.save_config(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
        [(node.op, _name(node.target), node.args, node.kwargs, node.name) for node in module.graph.nodes],
        [[type(x), *(getattr(x, n) for n in _TRAITS), *(getattr(x, n)() for n in _METHODS)] for x in inputs],
    ]
    return disk_cache.entry_path([repr(key)], ".pickle", FOLDER)


def _name(target: Any) -> str:
    return target if isinstance(target, str) else torch.fx.node._get_qualified_name(target)
