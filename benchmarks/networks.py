"""GPT-2, BERT, Llama and ResNet-50 as `transformers` defines them, with random weights and no dropout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

Network = tuple[Any, Any, Any]  # the model, an input and its labels


def _language(model: Any, batch: int, length: int) -> Network:
    tokens = torch.randint(model.config.vocab_size, (batch, length))
    return model, tokens, tokens


def gpt2(small: bool) -> Network:
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 97, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False, **(sizes if small else {})
    )
    return _language(hf.GPT2LMHeadModel(config), *((2, 8) if small else (8, 1024)))


def _widths(layers: int, width: int, heads: int, inner: int, words: int) -> dict[str, int]:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
    return dict(zip(names, (layers, width, heads, inner, words), strict=True))


def bert(small: bool) -> Network:
    sizes = _widths(2, 32, 2, 64, 97) if small else {}
    config = hf.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    return _language(hf.BertForMaskedLM(config), *((2, 8) if small else (16, 512)))


def llama(small: bool) -> Network:
    sizes = _widths(2, 32, 4, 64, 97) if small else _widths(8, 2048, 16, 5632, 32000)
    config = hf.LlamaConfig(num_key_value_heads=2 if small else 8, use_cache=False, **sizes)
    return _language(hf.LlamaForCausalLM(config), *((2, 8) if small else (2, 2048)))


def resnet(small: bool) -> Network:
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if small else {}
    batch, side, classes = (2, 32, 5) if small else (64, 224, 1000)
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=classes, **sizes))
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), images, torch.randint(classes, (batch,))


NETWORKS: dict[str, Callable[[bool], Network]] = {
    "gpt2": gpt2,
    "bert": bert,
    "llama": llama,
    "resnet": resnet,
}


def step(call: Callable[..., Any], model: Any, x: Any, labels: Any) -> list[Any]:
    """The logits; or in training mode the loss, and every parameter's gradient."""
    if not model.training:
        with torch.no_grad():
            return [call(x).logits]
    model.zero_grad()
    loss = call(x, labels=labels).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]
