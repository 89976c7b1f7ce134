import pandas as pd
import pytest
from scipy.stats import binomtest

import nodeele
from nodeele import InputError, InputWarning
from nodeele.annotation.sampling import compute_sign_test_p_value
from support import make_system_outputs

SOURCES, REFERENCES, OUTPUTS = make_system_outputs()


def test_sample_is_uniform_over_differing_segments():
    outputs = {"a": OUTPUTS["north"][:20], "b": OUTPUTS["north"][:10] + OUTPUTS["south"][10:20]}
    draws = (
        nodeele.sheet(SOURCES[:20], REFERENCES[:20], outputs, size=3, seed=n) for n in range(200)
    )
    counts = pd.concat(draws)["seg_id"].astype(int).value_counts()
    assert sorted(counts.index) == list(range(11, 21))
    assert 40 < counts.min() <= counts.max() < 80
    with pytest.warns(InputWarning, match="Only 10 segments"):
        assert len(nodeele.sheet(SOURCES[:20], REFERENCES[:20], outputs)) == 10


def test_sampling_rejects_identical_systems():
    same = SOURCES, REFERENCES, {"a": OUTPUTS["north"], "b": OUTPUTS["north"]}
    with pytest.raises(InputError, match="0 segments can be sampled"):
        nodeele.sheet(*same)


@pytest.mark.parametrize(("win_count", "loss_count"), [(9, 1), (1, 9), (5, 5), (0, 12)])
def test_sign_test_matches_scipy(win_count, loss_count):
    expected = binomtest(win_count, win_count + loss_count).pvalue
    assert compute_sign_test_p_value(win_count, loss_count) == pytest.approx(expected)
