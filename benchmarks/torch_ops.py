"""The operators as a PyTorch user would write them: with the library's own kernel wherever it has one."""

import torch
import torch.nn.functional as F

ATTENTION_SCALE = 0.125


def softmax(x):
    return torch.softmax(x, -1)


def logsumexp(x):
    return torch.logsumexp(x, -1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, 1e-5)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def soft_threshold(x):
    wide = x.float()
    cut = 0.5 * wide.abs().mean(-1, keepdim=True)
    shrunk = wide - wide.clamp(-cut, cut)
    return (shrunk / shrunk.abs().amax(-1, keepdim=True)).to(x.dtype)


def mean_squared_error(x, target):
    return F.mse_loss(x.float(), target.float()).reshape(1)


def batch_norm_statistics(x):
    variance, mean = torch.var_mean(x.float(), (0, 2), correction=0)
    return mean, variance


def max_pool(x):
    return F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)


def rope(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def int4_gemv(x, codes, scale):
    nibbles = (codes[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)) & 15
    weights = (nibbles - 8).reshape(*scale.shape, -1).to(x.dtype) * scale[..., None]
    return F.linear(x, weights.flatten(1))


def add_rms_norm(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight), total


def masked_softmax(x, mask):
    return torch.softmax((x * ATTENTION_SCALE).masked_fill(~mask, -torch.inf), -1).half()


def rms_norm_int8(x, weight):
    normal = rms_norm(x.float(), weight.float())
    scale = normal.abs().amax(-1) / 127
    return (normal / scale[:, None]).round().to(torch.int8), scale


def cross_entropy(x, label):
    return F.cross_entropy(x.float(), label, reduction="none")
