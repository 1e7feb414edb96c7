"""What a call checks of its arrays beyond their types: where they lie, and that no output overlaps anything."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from looprules.runtime.arrays.array import Array
from looprules.runtime.gpu.nvrtc import INSTALL
from looprules.tir.nodes import Buffer


class Given(NamedTuple):
    buffer: Buffer
    array: Array
    is_written: bool


def memory_problems(given: list[Given], on_gpu: bool) -> Iterator[tuple[Buffer, str]]:
    for one in given:
        if problem := _why_unusable(one, on_gpu) or _why_not_viewable(one) or _why_clashing(one, given):
            yield one.buffer, problem


def _why_unusable(given: Given, on_gpu: bool) -> str | None:
    _, array, is_written = given
    if array.on_gpu and not on_gpu:
        return (
            "must be in host memory for the cpu back end, got an array on a GPU device: copy it to the "
            f"host, or {INSTALL}"
        )
    if is_written and not array.writable:
        return "is an output, so it must be writable, got a read-only array"
    if array.nbytes and not array.address:
        return f"must have memory of its own, got a {type(array.owner).__name__} with none"
    return None


def _why_not_viewable(given: Given) -> str | None:
    _, array, is_written = given
    if array.is_dense or array.strides is None:
        return None
    axes = sorted(
        (abs(s), extent) for s, extent in zip(array.strides, array.type.shape, strict=True) if extent > 1
    )
    if any(offset % array.itemsize for offset in (array.address, *(stride for stride, _ in axes))):
        return f"must lie at multiples of {array.itemsize} bytes, got the strides {array.strides}: pass a dense copy"
    reach = array.itemsize
    for stride, extent in axes if is_written else ():
        if stride < reach:
            return f"is an output, but with the byte strides {array.strides} its elements may overlap"
        reach += stride * (extent - 1)
    return None


def _why_clashing(given: Given, others: Iterable[Given]) -> str | None:
    buffer, array, _ = given
    for other_buffer, other, is_written in others:
        if other_buffer is buffer:
            continue
        if is_written and array.overlaps(other):
            return f"overlaps the output `{other_buffer.name}` in memory: pass separate arrays"
        # NumPy arrays are copied to wherever the others are.
        elsewhere = not array.on_gpu or array.device not in (None, other.device)
        if other.device is not None and array.library != "numpy" and elsewhere:
            came = f"cuda:{array.device}" if array.on_gpu else "the CPU"
            return f"must be on the device cuda:{other.device}, as `{other_buffer.name}` is, got {came}"
    return None
