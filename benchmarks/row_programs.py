"""Products that only a row reduction reads, as plain loops."""

from __future__ import annotations

from typing import Any

from looprules.ops.common import f32
from looprules.ops.products import product
from looprules.script import tir as T


def nearest_centroid(points: int, centroids: int, width: int, dtype: str = "float16") -> Any:
    @T.prim_func
    def nearest_centroid(
        X: T.Buffer((points, width), dtype),
        C: T.Buffer((centroids, width), dtype),
        Nearest: T.Buffer((points,), "int32"),
    ):
        Norm = T.alloc_buffer((centroids,))
        Dot = T.alloc_buffer((points, centroids))
        Least = T.alloc_buffer((points,))
        for j, k in T.grid(centroids, width):
            with T.block("norm"):
                vj, vk = T.axis.remap("SR", [j, k])
                with T.init():
                    Norm[vj] = 0.0
                Norm[vj] = Norm[vj] + f32(C[vj, vk]) * f32(C[vj, vk])
        product(X, C, Dot, points, centroids, width)
        for i, j in T.grid(points, centroids):
            with T.block("argmin"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    Least[vi] = T.float32("inf")
                    Nearest[vi] = 0
                distance = Norm[vj] - 2.0 * Dot[vi, vj]
                if distance < Least[vi]:
                    Least[vi] = distance
                    Nearest[vi] = vj

    return nearest_centroid


def linear_cross_entropy(tokens: int, width: int, classes: int, dtype: str = "bfloat16") -> Any:
    @T.prim_func
    def linear_cross_entropy(
        X: T.Buffer((tokens, width), dtype),
        W: T.Buffer((classes, width), dtype),
        Label: T.Buffer((tokens,), "int32"),
        Loss: T.Buffer((tokens,), "float32"),
    ):
        Logit = T.alloc_buffer((tokens, classes))
        Max = T.alloc_buffer((tokens,))
        Sum = T.alloc_buffer((tokens,))
        product(X, W, Logit, tokens, classes, width)
        for i, j in T.grid(tokens, classes):
            with T.block("max"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    Max[vi] = T.float32("-inf")
                Max[vi] = T.max(Max[vi], Logit[vi, vj])
        for i, j in T.grid(tokens, classes):
            with T.block("sum"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    Sum[vi] = 0.0
                Sum[vi] = Sum[vi] + T.exp(Logit[vi, vj] - Max[vi])
        for i in range(tokens):
            with T.block("loss"):
                vi = T.axis.remap("S", [i])
                Loss[vi] = Max[vi] + T.log(Sum[vi]) - Logit[vi, Label[vi]]

    return linear_cross_entropy
