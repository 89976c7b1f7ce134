import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE

from nodeele import read_corpus
from nodeele.models.training import SmoteDecision, TrainingSet, decide_smote
from support import FEATURES, build_examples, make_pairs_table, make_scored_table, swap_sides


def make_imbalanced_table(minority_count, size=40):
    labels = ["b"] * minority_count + ["a"] * (size - minority_count)
    return make_pairs_table(size).assign(label=labels)


def swap_alternate_rows(table):
    return pd.concat([table[::2], swap_sides(table[1::2])], ignore_index=True)


@pytest.mark.parametrize(
    ("mode", "table", "expected"),
    [
        ("auto", make_imbalanced_table(15), SmoteDecision.USED),
        ("auto", swap_alternate_rows(make_imbalanced_table(10)), SmoteDecision.USED),
        ("auto", make_imbalanced_table(16), SmoteDecision.BALANCED),
        ("auto", make_imbalanced_table(1), SmoteDecision.TOO_FEW),
        (
            "auto",
            make_imbalanced_table(10).drop(columns=["system_a", "system_b"]),
            SmoteDecision.NOT_TWO_SYSTEMS,
        ),
        ("auto", make_scored_table(), SmoteDecision.NOT_TWO_SYSTEMS),
        ("on", make_scored_table(), SmoteDecision.USED),
        ("on", make_imbalanced_table(19), SmoteDecision.USED),
        ("on", make_imbalanced_table(20), SmoteDecision.BALANCED),
        ("off", make_imbalanced_table(10), SmoteDecision.OFF),
    ],
)
def test_smote_decision_depends_on_mode_and_class_balance(mode, table, expected):
    assert decide_smote(mode, read_corpus(table), build_examples(table)) is expected


@pytest.mark.parametrize("minority_count", [2, 3, 12])
def test_smote_balances_classes_and_copies_the_nearest_real_texts(minority_count):
    examples = build_examples(make_imbalanced_table(minority_count))
    rows = TrainingSet(examples, FEATURES, True, 0).get_training_rows()
    assert (len(rows), rows.target.mean()) == (2 * (40 - minority_count), 0.5)
    real, synthetic = rows[:40][rows.target[:40] == 1], rows[40:]
    assert set(real.translation_indices[:, 0]) == set(examples.features.pairs[:minority_count, 1])
    nearest = np.linalg.norm(synthetic.values[:, None] - real.values, axis=2).argmin(axis=1)
    assert (synthetic.translation_indices == real.translation_indices[nearest]).all()


@pytest.mark.parametrize("minority_count", [3, 25, 49])
def test_smote_partitions_a_large_training_set(monkeypatch, minority_count):
    part_sizes, fit_resample = [], SMOTE.fit_resample

    def record_part_size(smote, values, target):
        part_sizes.append(len(values))
        return fit_resample(smote, values, target)

    monkeypatch.setattr("nodeele.models.training._MAX_SMOTE_ROWS", 20)
    monkeypatch.setattr(SMOTE, "fit_resample", record_part_size)
    examples = build_examples(make_imbalanced_table(minority_count, 100))
    rows = TrainingSet(examples, FEATURES, True, 0).get_training_rows()
    assert len(rows) == 2 * (100 - minority_count)
    expected_pairs = set(map(frozenset, examples.translation_indices))
    assert set(map(frozenset, rows.translation_indices)) == expected_pairs
    # Each part needs two minority rows, so three cannot be partitioned.
    assert max(part_sizes) <= (21 if minority_count > 3 else 100)


def test_smote_excludes_the_validation_pairs():
    training_set = TrainingSet(build_examples(make_imbalanced_table(12, 60)), FEATURES, True, 0)
    assert len(training_set.inner_splits) == 5
    for split in training_set.inner_splits:
        rows = training_set.get_training_rows(split)
        validation_indices = training_set.rows.translation_indices[split.is_validation]
        assert len(rows) > split.is_training.sum()
        assert not np.isin(rows.translation_indices, validation_indices).any()
