"""Pastes in the device helpers that a program uses, so that its source needs no header of ours.

A helper is a paragraph of a file in `include/`, and defines the first `lr_` name in its code. Those of the
`ptx*.cuh` files need a GPU: the `cpu` back end skips them and supplies twins.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from looprules.cuda_emit.text.matrix_instructions import matrix_helpers

_NAME = re.compile(r"\blr_\w+")
_HEADERS = {"half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h", r"__nv_fp8_\w+": "cuda_fp8.h"}


@dataclass(frozen=True)
class _Helper:
    name: str
    text: str
    uses: frozenset[str]
    needs_gpu: bool


def _read_helpers() -> list[_Helper]:
    """In an order in which each follows those that it uses."""
    headers = [file for file in (Path(__file__).parent / "include").iterdir() if file.suffix == ".cuh"]
    helpers = []
    for header in sorted(headers, key=lambda file: (not file.name.startswith("ptx"), file.name)):
        for paragraph in header.read_text().strip().split("\n\n"):
            if names := _NAME.findall(re.sub("//.*", "", paragraph)):
                helpers.append(_Helper(names[0], paragraph, frozenset(names), header.name.startswith("ptx")))
    return helpers


# Read at import, so that the files are those whose digest keys the disk cache.
_HELPERS = _read_helpers()


def with_helpers(kernels: str) -> str:
    wanted, size = set(_NAME.findall(kernels)), 0
    while size < (size := len(wanted)):
        wanted = wanted.union(*(helper.uses for helper in _HELPERS if helper.name in wanted))
    used = [helper for helper in _HELPERS if helper.name in wanted]
    ptx = "\n\n".join([*(helper.text for helper in used if helper.needs_gpu), *matrix_helpers(kernels)])
    parts = [
        f"#ifndef LR_CPU\n{ptx}\n#endif" if ptx else "",
        *(h.text for h in used if not h.needs_gpu),
        kernels,
    ]
    code = "\n\n".join(filter(None, parts))
    plain = re.sub("//.*", "", code)
    includes = "".join(
        f"#include <{file}>\n" for kind, file in _HEADERS.items() if re.search(rf"\b{kind}\b", plain)
    )
    return f"{includes}\n{code}\n".lstrip()
