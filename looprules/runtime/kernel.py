"""A built function: it checks a call's arguments, finds the program for their class, and runs it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from typing import Any

from looprules.cuda_emit.program import Program
from looprules.errors import ArgumentError, EmitError, Error, ScheduleError
from looprules.runtime.arrays.allocation import empty_like
from looprules.runtime.arrays.array import Array, as_spans, dense_strides
from looprules.runtime.arrays.autograd import mark_overwritten, needs_gradient
from looprules.runtime.arrays.layouts import LayoutError, Layouts, choose_layouts
from looprules.runtime.arrays.view import view
from looprules.runtime.backends import Backend, Executable, get_backend
from looprules.runtime.gpu.backend import GpuExecutable
from looprules.runtime.gpu.cuda_driver import CudaContext
from looprules.runtime.gpu.devices import target_of
from looprules.runtime.gpu.fast_path import MISS, LaunchCache, launch_cache_for
from looprules.runtime.gpu.pycuda_arrays import empty_gpuarray
from looprules.runtime.gpu.streams import call_context
from looprules.runtime.memo import Memo
from looprules.runtime.memory_checks import Given, memory_problems
from looprules.runtime.sized_program import SizedProgram, size_program
from looprules.runtime.variants import Variants
from looprules.target import VECTOR_BYTES
from looprules.tir.arguments import Parameters, check_assumptions
from looprules.tir.dtypes import DType
from looprules.tir.host import Values, shape_of
from looprules.tir.literals import Number
from looprules.tir.nodes import PrimFunc, Var
from looprules.tir.signature import buffer_params, sizes

# Scheduling and proving are pure Python over libraries that are not thread-safe. Compilers run outside this.
_analysis_lock = threading.RLock()


@dataclass(frozen=True, slots=True)
class Prepared:
    """What all calls with the same types, strides, scalars and alignment share."""

    program: Program
    executable: Executable
    sized: SizedProgram
    missing: tuple[tuple[tuple[int, ...], DType], ...]  # the outputs to make
    context: CudaContext | None  # None on the cpu back end


class _Variant:
    def __init__(self, variants: Variants, key: Hashable) -> None:
        self.program = variants.program(key)
        self.why_partly_written = cache(partial(variants.why_partly_written, key))
        self._lock = threading.Lock()
        self._executable: Executable | None = None

    def compile(self, backend: Backend) -> Executable:
        with self._lock:
            self._executable = self._executable or backend.compile(self.program)
            return self._executable


class Kernel:
    """What `build` gives. Call it with the function's arguments, in order, from any number of threads.

    Trailing outputs that are left out are made, of the inputs' kind, and returned: one alone, several in a
    tuple. A call with every argument returns None.
    """

    def __init__(
        self,
        func: PrimFunc,
        variants: Variants,
        backend: str | Backend | None = None,
        index_check: Callable[[Sequence[Any]], None] | None = None,
    ) -> None:
        self.func = func
        self.backend = get_backend(backend)
        self._variants = variants
        self._for_views = cache(variants.for_views)
        self._index_check = index_check  # It gets every argument before a call runs, and may raise.
        self._parameters = Parameters(func)
        self._buffers = buffer_params(func)
        self._written = [func.params.index(buffer) in self._parameters.written for buffer in self._buffers]
        self._compiled: dict[Hashable, _Variant] = {}
        self._prepared: Memo[Hashable, Prepared] = Memo()
        self._fast_path: LaunchCache | None = None  # for calls like an earlier one

    def __repr__(self) -> str:
        params = ", ".join(param.name for param in self.func.params)
        return f"<Kernel {self.func.name}({params}) on {self.backend.name}, {len(self._compiled)} variants>"

    def __deepcopy__(self, copies: object) -> Kernel:
        """A copy of a model shares its kernels, as it shares its functions."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """What is pickled is how to build it. Compiled code comes back from the disk cache, or is made again."""
        return Kernel, (self.func, self._variants, self.backend.name, self._index_check)

    def __call__(self, *args: Any) -> Any:
        if self._fast_path is not None and (result := self._fast_path.run(args)) is not MISS:
            return result
        prepared, given = self._prepare(args)
        arrays = self._with_outputs(prepared, given)
        if detached := next(compress(self._buffers, map(needs_gradient, given)), None):
            warnings.warn(
                f"`{detached.name}` needs a gradient, but autograd cannot see a call of {self.func.name}: wrap "
                "it with looprules.torch.custom_op, or detach the tensor, or call under torch.no_grad()",
                stacklevel=2,
            )
        if prepared.sized.launches:
            self._check_indices(args, arrays[len(given) :])
            with as_spans(arrays, self._written) as spans:
                prepared.executable.run(prepared.sized, spans, self._written)
            mark_overwritten(list(compress(given, self._written)))
        kind = None if self._index_check else launch_cache_for(prepared.sized, arrays)
        if kind and isinstance(prepared.executable, GpuExecutable):
            self._fast_path = launches = self._fast_path if isinstance(self._fast_path, kind) else kind()
            launches.remember(args, prepared.executable, prepared.sized, arrays, self._written)
        made = tuple(array.owner for array in arrays[len(given) :])
        return made[0] if len(made) == 1 else made or None

    def compile_for(self, *args: Any) -> Program:
        """Does all that a call would but run. Threads that call this compile side by side."""
        return self._prepare(args)[0].program

    def _compile_ahead(self, values: Values, context: CudaContext | None) -> None:
        """`compile_for` before there are any arguments: for aligned ones of these sizes, in this context."""
        with context or nullcontext():
            self._variant(values, frozenset(), context).compile(self.backend)

    def time(self, *args: Any, budget: float = 0.02) -> float:
        """The seconds that a warm call keeps the device busy, measured on copies for about `budget` seconds.

        On the cpu back end it is the wall time of the simulation.
        """
        if not isinstance(budget, int | float):
            raise ArgumentError(f"budget must be a number of seconds, got {budget!r}")
        prepared, given = self._prepare(args)
        if not prepared.sized.launches:
            return 0.0
        arrays = self._with_outputs(prepared, given)
        self._check_indices(args, arrays[len(given) :])
        spans = [array if array.is_dense else array.as_span() for array in arrays]
        return prepared.executable.time(prepared.sized, spans, self._written, budget)

    @property
    def variants(self) -> Mapping[Hashable, Program]:
        """The program of each class of calls that the kernel has seen."""
        return {key: variant.program for key, variant in self._compiled.copy().items()}

    @property
    def source(self) -> str:
        """The CUDA of every variant so far. A function with no sizes or scalars has one from the start."""
        if not self._compiled:
            if sizes(self.func) or len(self._buffers) < len(self.func.params):
                raise Error(
                    f"the source of {self.func.name} depends on its arguments: call it or use "
                    "compile_for(*args) first, or get one source for all sizes from emit_cuda"
                )
            self._variant({}, frozenset(), None)
        return "\n".join(program.source for program in self.variants.values())

    def _prepare(self, args: Sequence[Any]) -> tuple[Prepared, list[Array]]:
        self._parameters.check_count(len(args))
        views = [self._view(position, argument) for position, argument in enumerate(args)]
        # A host array reaches a GPU as a copy, which is aligned.
        misaligned = frozenset(
            position
            for position, array in enumerate(views)
            if array and array.start % VECTOR_BYTES and array.nbytes and array.on_gpu == self.backend.on_gpu
        )
        given = [
            array.strided_type if array else argument for array, argument in zip(views, args, strict=True)
        ]
        arrays = [array for array in views if array]
        context = call_context(self.func, arrays[: len(self._buffers)]) if self.backend.on_gpu else None
        # Equal numbers can differ, as 1 does from 1.0 and 0.0 from -0.0.
        key: tuple[object, ...] = (
            context,
            misaligned,
            *(b if a else (type(b), _spelling(b)) for a, b in zip(views, given, strict=True)),
        )
        if prepared := self._prepared.get(key):
            self._check_memory(arrays)
            return prepared, arrays
        match = self._parameters.match(given)
        self._check_memory(arrays)
        variant = self._variant_for_views(views, match.values, misaligned, context)
        check_assumptions(variant.program.func, match.values)
        sized = size_program(variant.program, match.values)
        missing = tuple((shape_of(buffer, match.values), buffer.dtype) for buffer in match.missing)
        for position, buffer in enumerate(match.missing, len(args)):
            with _analysis_lock:
                why = variant.why_partly_written(position)
            if why:
                warnings.warn(
                    f"this call of {self.func.name} makes the output `{buffer.name}`, but {why}, and the rest is "
                    "uninitialised memory: pass that output, which a custom_op takes if `mutates=` names it",
                    stacklevel=3,
                )
        with context or nullcontext():
            prepared = Prepared(variant.program, variant.compile(self.backend), sized, missing, context)
        return self._prepared.remember(key, prepared), arrays

    def _variant(
        self, values: Values, misaligned: frozenset[int], context: CudaContext | None, layouts: Layouts = ()
    ) -> _Variant:
        with _analysis_lock:
            variants = self._for_views(layouts)[0] if layouts else self._variants
            target = context and target_of(context)
            variants = variants.on(target) if target else variants
            key = variants.classify(values, misaligned)
            name = key if variants is self._variants else (key, target, layouts)
            if name not in self._compiled:
                self._compiled[name] = _Variant(variants, key)
            variants.check(key, values)
            return self._compiled[name]

    def _variant_for_views(
        self,
        views: Sequence[Array | None],
        values: dict[Var, Number],
        misaligned: frozenset[int],
        context: CudaContext | None,
    ) -> _Variant:
        """Adds the strides that the variant takes to `values`."""
        layouts, strides = choose_layouts(self.func, views, misaligned, values)
        try:
            with _analysis_lock:
                values.update(zip(self._for_views(layouts)[1] if layouts else (), strides, strict=True))
                return self._variant(values, misaligned, context, layouts)
        except (EmitError, ScheduleError) as error:
            for param, array in zip(self.func.params, views, strict=False):
                if layouts and array and not array.is_dense:
                    dense = dense_strides(array.type.shape, array.itemsize)
                    problem = (
                        f"must be contiguous here, with byte strides {dense}, got {array.strides}: {error}"
                    )
                    raise LayoutError(*self._parameters.error(param, problem).args) from error
            raise

    def _view(self, position: int, argument: object) -> Array | None:
        try:
            return view(argument)
        except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
            problem = f"is a {type(argument).__name__} that cannot be passed to a kernel: {error}"
            raise self._parameters.error(self.func.params[position], problem) from error

    def _check_memory(self, arrays: Sequence[Array]) -> None:
        given = list(map(Given, self._buffers, arrays, self._written))
        if problem := next(memory_problems(given, self.backend.on_gpu), None):
            raise self._parameters.error(*problem)

    def _check_indices(self, args: Sequence[Any], made: Sequence[Array]) -> None:
        if self._index_check:
            self._index_check([*args, *(array.owner for array in made)])

    def _with_outputs(self, prepared: Prepared, given: list[Array]) -> list[Array]:
        model = max(given, key=lambda array: array.on_gpu, default=None)
        if model and model.library == "pycuda" and prepared.context:
            return given + [empty_gpuarray(model, prepared.context, *wanted) for wanted in prepared.missing]
        return given + [empty_like(model, *wanted) for wanted in prepared.missing]


def _spelling(scalar: Any) -> Hashable:
    if isinstance(scalar, int):
        return scalar
    return float(scalar).hex() if isinstance(scalar, float) else repr(scalar)
