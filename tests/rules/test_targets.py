"""NVRTC compiles every fourth kind of plan for one target, or with `--all-targets`, as in CI, every kind for all."""

from itertools import cycle, product

import pytest
from programs.kinds import all_kinds

import looprules as lr
from looprules.runtime.gpu.nvrtc import compile_cubin
from looprules.target import _ARCHITECTURES

KINDS = all_kinds()
TARGETS = [f"sm_{sm}" for sm in _ARCHITECTURES]


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("--all-targets")
    pairs = product(KINDS, TARGETS) if is_full else zip(list(KINDS)[::4], cycle(TARGETS))
    metafunc.parametrize(("name", "target"), list(pairs))


def test_nvrtc_compiles_it(name, target):
    """Where a target cannot run a kind's plan, the default rules take its function."""
    pytest.importorskip("cuda.bindings.nvrtc")
    kind = KINDS[name]
    program = lr.emit_cuda(lr.schedule(kind.func, kind.rules, target), target)
    assert compile_cubin(program.source, program.arch).startswith(b"\x7fELF")
