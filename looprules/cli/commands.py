"""The six commands. Each prints its result, and returns whether its checks passed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import looprules as lr
from looprules.cli.array_files import plan_outputs, read_arguments, save_outputs
from looprules.cli.inputs import (
    Own,
    choose_values,
    evaluated_arguments,
    implied_values,
    random_inputs,
    safe_arguments,
)
from looprules.cli.job import Job
from looprules.cli.output import show_code, show_json, show_report
from looprules.cuda_emit.program import Size
from looprules.driver.explaining import Explanation, KernelExplanation
from looprules.driver.tolerance import compare_outputs, tolerance_for
from looprules.tir.build import eq
from looprules.tir.host import Values, host_int
from looprules.tir.visit import variables


@dataclass(frozen=True)
class Result:
    """What a command says of one function: `text` to people, and `record` to programs."""

    text: str
    record: Mapping[str, object]
    ok: bool = True


def schedule(job: Job) -> bool:
    source = job.parsed
    if isinstance(source, lr.PrimFunc):
        source = job.specialized(source)
    else:
        source = lr.IRModule({name: job.specialized(func) for name, func in source.items()})
    show_code(lr.schedule(source, **_settings(job)).script(), "python")
    return True


def emit(job: Job) -> bool:
    if len(job.functions) > 1 and not job.options.json:
        raise lr.Error(f"pick a function with --func: {', '.join(func.name for func in job.functions)}")
    for func in job.functions:
        program = lr.emit_cuda(lr.schedule(job.specialized(func), **_settings(job)), job.options.target)
        if job.options.json:
            launches = _launches(program, job.given(func))
            show_json(
                {
                    "function": func.name,
                    "target": program.target.arch,
                    "arch": program.arch,
                    "launches": launches,
                    "source": program.source,
                }
            )
        else:
            show_code(program.source, "cuda")
    return True


def explain(job: Job, func: lr.PrimFunc) -> Result:
    found = _explanation(job, func, job.given(func))
    splits = [
        {"rule": type(split.rule).__name__, "blocks": split.claim.blocks, "plan": _plan(split.claim.plan)}
        for split in found.splits
    ]
    kernels = [_kernel_record(kernel) for kernel in found.kernels]
    return Result(str(found), {"target": found.target.arch, "splits": splits, "kernels": kernels})


def verify(job: Job, func: lr.PrimFunc) -> Result:
    """The user's own loops come first, so that a fault in them is shown in their terms."""
    exactly = tuple(eq(var, int(value)) for var, value in job.given(func).items() if var.dtype.is_index)

    def report(one: lr.PrimFunc) -> Any:
        return lr.verify(replace(one, assumptions=(*one.assumptions, *exactly)))

    reports = {"written": report(func)}
    if not func.is_scheduled:
        reports["scheduled"] = report(lr.schedule(job.specialized(func), **_settings(job)))
    proved = all(found.proved for found in reports.values())
    claims = [{"form": form, **asdict(claim)} for form, found in reports.items() for claim in found.claims]
    text = "\n".join(f"as {form}:\n{found}" for form, found in reports.items())
    return Result(text, {"proved": proved, "claims": claims}, proved or not job.options.strict)


def run(job: Job, func: lr.PrimFunc) -> Result:
    options, (own, values) = job.options, _given(job, func)
    files = plan_outputs(
        func, options.save, keep=[Path(options.file), *(file.path for file in options.input)]
    )
    kernel = lr.build(func, backend=options.backend, **_settings(job))
    args, expected = evaluated_arguments(func, values, options.seed, own)
    kernel(*args)
    save_outputs(files, dict(zip(func.params, args, strict=True)))
    tolerance = options.tolerance
    if tolerance is None:
        tolerance = tolerance_for(func, args, options.fast_math, options.tf32)
    agreements = compare_outputs(func, args, expected, tolerance)
    ok = all(agreement.ok for agreement in agreements)
    outputs = [
        {
            "name": a.name,
            "ok": a.ok,
            "error": a.error if math.isfinite(a.error) else None,
            "tolerance": a.tolerance,
        }
        for a in agreements
    ]
    heading = _heading(kernel, args, values)
    text = "\n".join([heading.text, *(f"  {agreement}" for agreement in agreements)])
    return Result(text, {**heading.record, "ok": ok, "outputs": outputs}, ok)


def bench(job: Job, func: lr.PrimFunc) -> Result:
    options, (own, values) = job.options, _given(job, func)
    kernel = lr.build(func, backend=options.backend, **_settings(job))
    args = safe_arguments(func, values, options.seed, own)
    seconds, heading = kernel.time(*args), _heading(kernel, args, values)
    kernels = _explanation(replace(job, numbers=_by_name(values)), func, values).kernels
    moved = sum(host_int(size, values) for one in kernels for size in (one.bytes_read, one.bytes_written))

    def speed(time: float) -> str:
        return f"{time * 1e6:.1f} us, {moved / time / 1e9 if time else 0:.1f} GB/s"

    lines = [heading.text, f"  {speed(seconds)} over the {moved} bytes that it must move"]
    record = {**heading.record, "microseconds": seconds * 1e6, "bytes": moved}
    if options.tune:
        rules = lr.tune(func, *args, backend=kernel.backend, **_settings(job))
        tuned = lr.build(func, backend=kernel.backend, **{**_settings(job), "rules": rules}).time(*args)
        lines.append(f"  {speed(tuned)} with the rules {rules}")
        record["tuned"] = {"microseconds": tuned * 1e6, "rules": repr(rules)}
    if not kernel.backend.on_gpu:
        lines.append("  The cpu back end simulates a GPU, and its times say nothing about one.")
    return Result("\n".join(lines), record)


def _for_each_function(command: Callable[[Job, lr.PrimFunc], Result], job: Job) -> bool:
    ok = True
    for func in job.functions:
        result = command(job, func)
        if job.options.json:
            show_json({"function": func.name, **result.record})
        else:
            show_report(result.text)
        ok = ok and result.ok
    return ok


COMMANDS: dict[str, Callable[[Job], bool]] = {
    "schedule": schedule,
    "emit": emit,
    **{command.__name__: partial(_for_each_function, command) for command in (explain, verify, run, bench)},
}


def _given(job: Job, func: lr.PrimFunc) -> tuple[Own, Values]:
    """The user's own arguments, and a value for each size and scalar."""
    if len(job.functions) > 1 and (job.options.input or getattr(job.options, "save", None)):
        raise lr.Error(f"pick a function with --func: {', '.join(one.name for one in job.functions)}")
    own = read_arguments(func, job.options.input)
    if own and (rest := random_inputs(func, own)):
        warnings.warn(
            f"no --input gives {', '.join(b.name for b in rest)}: using random values", stacklevel=2
        )
    return own, choose_values(func, implied_values(func, job.given(func), own))


def _settings(job: Job) -> dict[str, Any]:
    options = job.options
    return {
        "rules": options.rule,
        "target": options.target,
        "fast_math": options.fast_math,
        "tf32": options.tf32,
    }


def _explanation(job: Job, func: lr.PrimFunc, values: Values) -> Explanation:
    found = lr.explain(job.specialized(func), **_settings(job))
    kernels = (
        replace(one, bytes_read=_at(one.bytes_read, values), bytes_written=_at(one.bytes_written, values))
        for one in found.kernels
    )
    return replace(found, kernels=tuple(kernels))


def _at(size: Size, values: Values) -> Size:
    """A number, if `values` has all that it depends on."""
    return size if isinstance(size, int) or set(variables(size)) - set(values) else host_int(size, values)


def _by_name(values: Values) -> dict[str, int | float]:
    return {var.name: value for var, value in values.items()}


def _plan(plan: Any) -> object:
    return asdict(plan) if is_dataclass(plan) and not isinstance(plan, type) else plan


def _kernel_record(kernel: KernelExplanation) -> dict[str, object]:
    return {
        "blocks": kernel.blocks,
        "rule": None if kernel.rule is None else type(kernel.rule).__name__,
        "plan": _plan(kernel.plan),
        "bytes_read": kernel.bytes_read,
        "bytes_written": kernel.bytes_written,
        "notes": kernel.notes,
        "slow": kernel.slow,
        "declined": [{"rule": type(rule).__name__, "reason": reason} for rule, reason in kernel.declined],
    }


def _launches(program: lr.Program, values: Values) -> list[dict[str, object]]:
    return [
        {
            "name": launch.name,
            "grid": [_at(extent, values) for extent in launch.grid],
            "block": launch.block,
            "cluster": launch.cluster,
            "shared_bytes": _at(launch.shared_bytes, values),
        }
        for launch in program.launches
    ]


def _heading(kernel: lr.Kernel, args: list[Any], values: Values) -> Result:
    """What ran, and where."""
    program, sizes = kernel.compile_for(*args), _by_name(values)
    backend, arch, count = kernel.backend.name, program.target.arch, len(program.launches)
    device = f"the GPU ({backend}, {arch})" if kernel.backend.on_gpu else f"the cpu back end (as {arch})"
    call = f"{kernel.func.name}({', '.join(f'{name}={value}' for name, value in sizes.items())})"
    record = {"sizes": sizes, "backend": backend, "target": arch, "launches": _launches(program, values)}
    return Result(f"{call} on {device}: {count} kernel{'s' * (count != 1)}", record)
