"""NVRTC compiles every kind of plan: for one target each, or with `--all-targets` for all."""

from itertools import cycle, product

import pytest
from programs.kinds import all_kinds

import looprules as lr
from looprules.runtime.gpu.nvrtc import compile_cubin
from looprules.target import _ARCHITECTURES

KINDS = all_kinds()
TARGETS = [f"sm_{sm}" for sm in _ARCHITECTURES]


def pytest_generate_tests(metafunc):
    pairs = (
        product(KINDS, TARGETS) if metafunc.config.getoption("--all-targets") else zip(KINDS, cycle(TARGETS))
    )
    metafunc.parametrize(("name", "target"), list(pairs))


def test_nvrtc_compiles_it(name, target):
    """Where a target cannot run a kind's plan, the default rules take its function."""
    pytest.importorskip("cuda.bindings.nvrtc")
    kind = KINDS[name]
    program = lr.emit_cuda(lr.schedule(kind.func, kind.rules, target), target)
    assert compile_cubin(program.source, program.arch).startswith(b"\x7fELF")
