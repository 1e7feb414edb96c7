"""Small GPT-2, BERT, Llama and ResNet give eager's losses and gradients, with every product lowered."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from benchmarks.networks import NETWORKS, step  # noqa: E402
from looprules.torch.compiler.backend import compile_module  # noqa: E402


@pytest.mark.parametrize("name", NETWORKS)
def test_a_training_step_matches_eager(name):
    torch.manual_seed(0)
    model, x, labels = NETWORKS[name](small=True)
    ours = torch.compile(model, backend=compile_module, options={"strict": True, "library": False})
    expected = step(model, model, x, labels)
    torch.testing.assert_close(step(ours, model, x, labels), expected, rtol=1e-3, atol=1e-5)
