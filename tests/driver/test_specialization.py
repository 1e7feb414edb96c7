"""`build` specialises by class, never by exact size."""

import numpy as np
import pytest
from support.check_kernel import assert_close, check_kernel, random_arguments

import looprules as lr
from looprules import ops
from looprules.driver.specialization import Classifier


@pytest.mark.parametrize("func", [ops.softmax(), ops.layer_norm(dtype="float32"), ops.rms_norm_int8()])
def test_every_length_to_5000_falls_in_a_few_classes_that_hold_it(func):
    classifier = Classifier(func)
    keys = {n: classifier.classify(dict(zip(classifier.sizes, (3, n), strict=True))) for n in range(1, 5001)}
    assert len(set(keys.values())) <= 40
    for length, key in keys.items():
        assert key.sizes[1].low <= length <= key.sizes[1].high and length % key.sizes[1].multiple == 0


def test_one_variant_serves_both_ends_of_its_class(backend):
    func = ops.layer_norm()
    kernel = lr.build(func, backend=backend)
    for length in (1025, 1501, 2047):
        check_kernel(func, kernel, rows=3, length=length)
    assert len(kernel.variants) == 1


def test_a_misaligned_view_is_right():
    func = ops.softmax(3, 64)
    x, y = random_arguments(func)
    view = np.concatenate([[np.float16(0)], x.ravel()])[1:].reshape(x.shape)
    lr.evaluate(func, x, y)
    for built in (func, lr.schedule(func)):
        assert_close([lr.build(built, backend="cpu")(view)], [y])
