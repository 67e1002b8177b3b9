import numpy as np
import pytest

from streamlogit.jit import arithmetic
from streamlogit.jit.decorators import kernel


@kernel
def evaluate_functions(inputs, outputs):
    for index in range(inputs.shape[1]):
        outputs[0, index] = arithmetic.compute_exp(inputs[0, index])
        outputs[1, index] = arithmetic.compute_log(inputs[1, index])
        outputs[2, index] = arithmetic.compute_sine(inputs[2, index])
        outputs[3, index] = arithmetic.compute_arcsine(inputs[3, index])


def test_the_functions_agree_with_numpy():
    x = np.linspace(-1, 1, 10_001)
    inputs, outputs = np.array([700 * x, 10 ** (300 * x), np.pi * x, abs(x)]), np.empty((4, len(x)))
    evaluate_functions(inputs, outputs)
    assert outputs[0] == pytest.approx(np.exp(inputs[0]), rel=1e-14, abs=0)
    assert outputs[1] == pytest.approx(np.log(inputs[1]), rel=1e-14)
    assert outputs[2] == pytest.approx(np.sin(inputs[2]), abs=1e-11)
    assert outputs[3] == pytest.approx(np.arcsin(inputs[3]), abs=1e-7)
