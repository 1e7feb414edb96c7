"""What `torch.compile(..., options=...)` may ask for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from looprules.errors import Error

# Whether each of PyTorch's modes replays CUDA graphs. Nothing here is tuned, so that is all that a mode decides.
_MODES = {
    "default": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


@dataclass(frozen=True)
class Options:
    strict: bool = False  # a region that fails to compile is an error
    library: bool = True  # products may stay with cuBLAS and cuDNN
    cuda_graphs: bool = False
    fast_math: bool | None = None

    @staticmethod
    def of(mode: str | None, given: Mapping[str, Any] | None) -> Options:
        names = [field.name for field in fields(Options)]
        if mode not in (None, *_MODES):
            raise Error(f"the mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}")
        for name, value in (given or {}).items():
            if name not in names:
                raise Error(f"the looprules back end has no option {name!r}: use {', '.join(names)}")
            if not isinstance(value, bool | None):
                raise Error(f"the option {name!r} must be True or False, got {value!r}")
        return Options(**{"cuda_graphs": _MODES[mode or "default"], **(given or {})})
