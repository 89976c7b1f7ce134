import numpy as np
import pytest
from sklearn.svm import LinearSVC

from nodeele.models.baselines import solve_linear_svm


@pytest.mark.parametrize("cost", [0.001, 0.1, 10.0])
def test_svm_solver_matches_linear_svc(cost):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(500, 30)) / np.arange(1, 31)).astype(np.float32)
    signs = np.sign(values.sum(axis=1) + rng.normal(size=500)).astype(np.float32)
    svc = LinearSVC(C=cost, fit_intercept=False, dual=False, tol=1e-8).fit(values, signs)
    actual = values @ solve_linear_svm(values * signs[:, None], cost)
    expected = values @ svc.coef_[0]
    assert actual == pytest.approx(expected, abs=0.01 * abs(expected).max())
