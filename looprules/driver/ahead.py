"""Compiles many functions side by side, before their first calls."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from looprules.driver.building import _Variants
from looprules.driver.options import context_for
from looprules.driver.program_cache import ProgramCache
from looprules.driver.specialization import Classifier
from looprules.rules.defaults import default_rules
from looprules.rules.engine.rule import Context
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

    contexts, cores = {job: _context(job) for job in dict.fromkeys(jobs)}, len(os.sched_getaffinity(0))
    kernels = {job: _kernel(job, context) for job, context in contexts.items()}
    apart = cores >= MIN_CORES and len(kernels) > 1
    with ThreadPoolExecutor(cores) as pool:
        futures = {
            job: pool.submit(_compile, job, kernels[job], contexts[job], apart=apart) for job in kernels
        }
        bar = tqdm(
            futures.items(), "looprules: compiling", unit="region", leave=False, disable=None, delay=PATIENCE
        )
        return {job: future.exception() or kernels[job] for job, future in bar}


def _context(job: Job) -> Context:
    return context_for(
        None if job.gpu is None else target_of(cuda_driver.primary_context(job.gpu)), job.fast_math
    )


def _kernel(job: Job, context: Context) -> Kernel:
    if (kernel := _kernels.get(key := (job.text, job.gpu, job.fast_math))) is None:
        variants = _Variants(job.func, default_rules(), context)
        kernel = _kernels[key] = Kernel(job.func, variants, "cpu" if job.gpu is None else None)
    return kernel


def _compile(job: Job, kernel: Kernel, context: Context, *, apart: bool) -> None:
    values = dict(
        zip((param for param in kernel.func.params if isinstance(param, Var)), job.sizes, strict=True)
    )
    if apart:
        key = Classifier(kernel.func).classify(values)
        # Scheduling holds Python's lock, so another process does it. This entry says that one has.
        ProgramCache(kernel.func).get(
            ("ahead", key, context), lambda: _in_a_process(kernel.func, context, values)
        )
    kernel._compile_ahead(values, None if job.gpu is None else cuda_driver.primary_context(job.gpu))


def _in_a_process(func: PrimFunc, context: Context, values: dict[Var, int]) -> None:
    """Not by `multiprocessing`, which would fork CUDA or else run the user's script again.

    If the process fails, this one does the work itself, and meets the error.
    """
    subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((func, context, values)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        check=False,
    )


def _fill_the_cache(func: PrimFunc, context: Context, values: dict[Var, int]) -> None:
    variants = _Variants(func, default_rules(), context)
    key = variants.classify(values, frozenset())
    variants.program(key)
    variants.check(key, values)


if __name__ == "__main__":
    _fill_the_cache(*pickle.load(sys.stdin.buffer))
