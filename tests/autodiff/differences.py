"""The oracle: central differences of plain NumPy code."""

import numpy as np


def jacobian_of(f, step=1e-4):
    def jacobian(x):
        x = np.asarray(x, float)
        units = np.eye(x.size).reshape(-1, *x.shape) * step
        columns = [(np.asarray(f(x + unit)) - np.asarray(f(x - unit))) / (2 * step) for unit in units]
        return np.stack(columns, -1).reshape(columns[0].shape + x.shape)

    return jacobian


def assert_close(found, expected, tolerance=1e-5):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
