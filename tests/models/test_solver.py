"""The genre-specific weights of the linear model."""

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError, InputWarning
from nodeele.features.feature_sets import load_feature_set
from nodeele.models.solver import fit_linear_model
from nodeele.models.training import TrainingSet, choose_prior
from support import (
    FEATURES,
    build_examples,
    compute_accuracy,
    get_first_comparison,
    make_pairs_table,
    swap_sides,
)

pytestmark = pytest.mark.filterwarnings("ignore:The built-in judge learned")
PREFERRED_WORDS = {"legal": "shall", "medical": "shell"}


def make_genre_table(size, seed, preferred_words=PREFERRED_WORDS):
    """Return pairs that differ in their last word, with labels by each genre's preferred word."""
    table = make_pairs_table(size, seed)
    table["genre"] = np.resize(np.repeat(list(preferred_words), 4), size)
    for side in "ab":
        is_shall = (table["label"] == side) == (table["genre"].map(preferred_words) == "shall")
        table[f"translation_{side}"] = table["reference"] + np.where(is_shall, " shall", " shell")
    return table


def fit_linear_judge(table):
    prior, _ = choose_prior(load_feature_set(), from_scratch=False)
    return TrainingSet(build_examples(table), FEATURES, False, 0, prior).fit_judge(fit_linear_model)


@pytest.fixture(scope="module")
def genre_judge(tmp_path_factory):
    directory = tmp_path_factory.mktemp("genres")
    nodeele.train(make_genre_table(120, 0)).save(directory)
    return nodeele.load(directory)


def test_genre_weights_fit_opposite_preferences(genre_judge):
    table = make_genre_table(40, 1)
    predictions = genre_judge.predict(table.assign(genre=table["genre"].str.upper()))
    assert compute_accuracy(predictions) == 1
    assert genre_judge.predict(swap_sides(table))["p_nodeele"].equals(1 - predictions["p_nodeele"])
    equal_pairs = pd.concat([table[:1].assign(genre=genre) for genre in PREFERRED_WORDS])
    assert set(genre_judge.predict(equal_pairs)["winner"]) == {"a", "b"}


def test_genre_weights_fit_a_minority_genre():
    preferred_words = dict.fromkeys("abcd", "shall") | {"small": "shell"}
    table = make_genre_table(200, 0, preferred_words)
    judge = fit_linear_judge(table.replace({"genre": dict.fromkeys("abcd", "large")}))
    test_table = make_genre_table(100, 1, preferred_words).query("genre == 'small'")
    margins = judge.predict_margins(build_examples(test_table))
    assert ((margins > 0) == (test_table["label"] == "a")).all()


def test_unknown_genre_uses_the_shared_weights_with_a_warning(genre_judge):
    table = make_genre_table(8, 1)
    with pytest.warns(InputWarning, match="shared weights alone"):
        actual, expected = (genre_judge.predict(table.assign(genre=g)) for g in ("poetry", ""))
    assert actual["p_nodeele"].equals(expected["p_nodeele"])


def test_compare_applies_the_genre_option_to_line_input(genre_judge):
    table = make_pairs_table(30, seed=1)
    outputs = {word: table["reference"] + f" {word}" for word in PREFERRED_WORDS.values()}
    lines = table["source"], table["reference"], outputs
    for genre, word in PREFERRED_WORDS.items():
        result = nodeele.compare(*lines, judge=genre_judge, genre=genre, language_pair="en-de")
        assert result.winner == word
        attribution_sum = sum(get_first_comparison(result)["drivers"].values())
        assert attribution_sum == pytest.approx(result.segments["p_nodeele"].mean() - 0.5, abs=0.01)
    with pytest.raises(InputError, match="already specifies genres"):
        nodeele.compare(*lines, genre="legal", docs=["news\tone"] * 30)


def test_genres_with_equal_preferences_rarely_get_separate_weights():
    adapted_count = 0
    for seed in range(4):
        table = make_pairs_table(120, seed)
        table.loc[::4, "label"] = np.random.default_rng(seed).choice(["a", "b"], 30)
        adapted_count += len(fit_linear_judge(table).scorer.by_genre)
    assert adapted_count <= 1
