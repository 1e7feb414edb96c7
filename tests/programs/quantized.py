"""Quantised products as users write them, and arguments that use the whole range of their codes."""

import numpy as np
from programs.gemms import program
from support.check_kernel import random_arguments

from looprules.tir.signature import buffer_params


def scaled(m, n, k, left, right, layout="nt", inside=False, by_row=True):
    """Scales for each row or each tensor, `inside` the sum or after it. Float32 operands are cut to tf32."""
    sums = "int32" if "int" in left and not inside else "float32"
    widen = "T.tf32" if left == "float32" else f"T.{sums}"
    a, b = "A[i, r]" if layout[0] == "n" else "A[r, i]", "B[r, j]" if layout[1] == "n" else "B[j, r]"
    sa, sb = ("Sa[i]", "Sb[j]") if by_row else ("Sa[0]", "Sb[0]")
    term = f"({widen}({a}) * {sa}) * ({widen}({b}) * {sb})" if inside else f"{widen}({a}) * {widen}({b})"
    return program(
        {
            "A": ([m, k] if layout[0] == "n" else [k, m], left),
            "B": ([k, n] if layout[1] == "n" else [n, k], right),
            "Sa": ([m if by_row else 1], "float32"),
            "Sb": ([n if by_row else 1], "float32"),
            "Y": ([m, n], "float16" if "float8" in left else "float32"),
        },
        {"C": ([m, n], sums)},
        ("product", {"i": m, "j": n, "r": k}, f"C[i, j] += {term}"),
        ("scale", {"i": m, "j": n}, "Y[i, j] = C[i, j]" + f" * {sa} * {sb}" * (not inside)),
    )


def block_scaled(m, n, k, dtype, block, together=False):
    """Each operand is scaled by itself, or their product by both scales `together`."""
    a, b, sa, sb = (
        "T.float32(A[i, r])",
        "T.float32(B[j, r])",
        f"Sa[i, r // {block}]",
        f"Sb[j // {block}, r // {block}]",
    )
    term = f"{a} * {b} * {sa} * {sb}" if together else f"({a} * {sa}) * ({b} * {sb})"
    return program(
        {
            "A": ([m, k], dtype),
            "B": ([n, k], dtype),
            "Sa": ([m, k // block], "float32"),
            "Sb": ([f"({n} + {block - 1}) // {block}", k // block], "float32"),
            "Y": ([m, n], "bfloat16"),
        },
        {},
        ("product", {"i": m, "j": n, "r": k}, f"Y[i, j] += {term}"),
    )


def coded_weights(m, n, k, dtype="float16", bits=4, group=32, across=False, word="int32", rounded=True):
    """Weights of 8 bits, or packed into words. They lie `across` the sum or along it.

    Each `group` has a scale, and then a weight is `rounded` to 16 bits or not. Int8 activations have no scales.
    """
    count = 1 if bits == 8 else np.dtype(word).itemsize * 8 // bits
    load = f"Codes[r // {count}, j]" if across else f"Codes[j, r // {count}]"
    code = (
        load
        if bits == 8
        else f"(T.int32({load}) >> T.int32(r % {count} * {bits}) & {2**bits - 1}) - {2**bits // 2}"
    )
    params = {
        "X": ([m, k], dtype),
        "Codes": ([k // count, n] if across else [n, k // count], "int8" if bits == 8 else word),
    }
    if dtype == "int8":
        term, params["Y"] = f"T.int32(X[i, r]) * T.int32({code})", ([m, n], "int32")
    else:
        params |= {"Scale": ([n, k // (group or k)], dtype), "Y": ([m, n], dtype)}
        scale = f"Scale[j, r // {group}]" if group else "Scale[j, 0]"
        wide = dtype if rounded and group else "float32"
        term = f"T.{wide}(X[i, r]) * (T.{wide}({code}) * T.{wide}({scale}))"
    return program(params, {}, ("product", {"i": m, "j": n, "r": k}, f"Y[i, j] += {term}"))


def full_range_arguments(func, **sizes):
    arrays, random = random_arguments(func, **sizes), np.random.default_rng(1)
    for param, array in zip(buffer_params(func)[:-1], arrays, strict=False):
        if param.dtype.is_integer:
            array[...] = random.integers(param.dtype.lowest, param.dtype.highest, array.shape, endpoint=True)
    return arrays
