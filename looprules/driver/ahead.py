"""Compiles many functions side by side, before their first calls."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from looprules.driver.building import _Variants
from looprules.driver.scheduling import context_for
from looprules.rules.defaults import default_rules
from looprules.runtime.gpu import cuda_driver
from looprules.runtime.gpu.devices import target_of
from looprules.runtime.kernel import Kernel
from looprules.tir.nodes import PrimFunc, Var

# With fewer, starting processes costs more than it saves.
MIN_CORES = 4
# A bar appears once compiling has taken this many seconds.
PATIENCE = 2

_kernels: WeakValueDictionary[tuple[str, int | None, bool | None], Kernel] = WeakValueDictionary()


@dataclass(frozen=True)
class Job:
    """`func`, which prints as `text`, for a GPU or else the cpu back end. Its sizes are its scalar parameters."""

    text: str
    gpu: int | None
    fast_math: bool | None
    sizes: tuple[int, ...]
    func: PrimFunc = field(compare=False)


def compile_all(jobs: Iterable[Job]) -> dict[Job, Kernel | BaseException]:
    """Each job's kernel, or why it has none. Equal functions share one kernel."""
    from tqdm import tqdm  # It is slow to import.

    kernels = {job: _kernel(job) for job in dict.fromkeys(jobs)}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        futures = {job: pool.submit(_compile, job, kernel) for job, kernel in kernels.items()}
        bar = tqdm(
            futures.items(), "looprules: compiling", unit="region", leave=False, disable=None, delay=PATIENCE
        )
        return {job: future.exception() or kernels[job] for job, future in bar}


def _kernel(job: Job) -> Kernel:
    if (kernel := _kernels.get(key := (job.text, job.gpu, job.fast_math))) is None:
        target = None if job.gpu is None else target_of(cuda_driver.primary_context(job.gpu))
        variants = _Variants(job.func, default_rules(), context_for(target, job.fast_math))
        kernel = _kernels[key] = Kernel(job.func, variants, "cpu" if job.gpu is None else None)
    return kernel


def _compile(job: Job, kernel: Kernel) -> None:
    values = dict(
        zip((param for param in kernel.func.params if isinstance(param, Var)), job.sizes, strict=True)
    )
    kernel._compile_ahead(values, None if job.gpu is None else cuda_driver.primary_context(job.gpu))
