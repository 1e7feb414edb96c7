"""Products that only a row reduction reads, so that they need not be stored. `benchmarks.attention` times them."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks.case import TOLERANCES, Case, Tensors
from benchmarks.row_programs import linear_cross_entropy, nearest_centroid

# The reference takes this many rows at a time, since it does store the product.
ROWS = 2048


def distances(x: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return torch.addmm((c * c).sum(1), x, c.T, alpha=-2)


def losses(x: torch.Tensor, w: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, w), labels.long(), reduction="none").float()


class NearestCase(Case):
    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        """A centroid is right if it is as near as the nearest, but for a rounding in the type of the inputs."""
        (x, c), (chosen,) = inputs, results
        if not bool(((chosen >= 0) & (chosen < len(c))).all()):
            return "some indices are out of range"
        every = distances(x.float(), c.float())
        gaps = every.gather(1, chosen.long()[:, None])[:, 0] - every.amin(1)
        wrong = int((gaps > TOLERANCES[x.dtype] * every.abs().mean()).sum())
        return f"{wrong} of {len(x)} points have a nearer centroid" if wrong else None


class LossCase(Case):
    def mismatch(self, inputs: Tensors, results: Tensors) -> str | None:
        """To the precision of the inputs, to which PyTorch rounds its logits."""
        (x, w, labels), (got,) = inputs, results
        wide = w.float()
        want = torch.cat(
            [losses(a.float(), wide, b) for a, b in zip(x.split(ROWS), labels.split(ROWS), strict=True)]
        )
        wrong = len(x) - int(
            ((got - want).abs() <= 2 * torch.finfo(x.dtype).eps * want.abs().clamp(min=1)).sum()
        )
        return f"{wrong} of {len(x)} losses are wrong" if wrong else None


CASES = [
    NearestCase(
        "nearest centroid 262144 x 2048 x 64",
        nearest_centroid,
        {"points": 262144, "centroids": 2048, "width": 64},
        lambda x, c: distances(x, c).argmin(1),
        tags=("row product",),
    ),
    LossCase(
        "linear cross-entropy 8192 x 128256 x 2048",
        linear_cross_entropy,
        {"tokens": 8192, "width": 2048, "classes": 128256},
        losses,
        adjust={
            "X": lambda x, sizes: x.mul_(sizes["width"] ** -0.5),
            "Label": lambda x, sizes: x.remainder_(sizes["classes"]),
        },
        tags=("row product",),
    ),
]
