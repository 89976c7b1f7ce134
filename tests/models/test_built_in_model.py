import re
import zipfile

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele.features import similarity
from nodeele.models.storage import BUILT_IN_DIRECTORY, load_built_in_model
from support import JUDGED_PATH, compute_accuracy, make_pairs_table, swap_sides

pytestmark = pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
SAMPLE_TABLE = pd.read_csv(JUDGED_PATH, sep="\t")


def predict_probabilities(table):
    return nodeele.load().predict(table)["p_nodeele"]


def test_built_in_model_is_accurate_and_antisymmetric():
    table = make_pairs_table(60)
    predictions = nodeele.load().predict(table)
    assert compute_accuracy(predictions) > 0.95
    assert predictions["p_nodeele"].equals(1 - predict_probabilities(swap_sides(table)))


def test_built_in_model_is_small_credits_its_data_and_has_no_word_weights():
    assert sum(path.stat().st_size for path in BUILT_IN_DIRECTORY.iterdir()) < 2_000_000
    card = (BUILT_IN_DIRECTORY / "README.md").read_text(encoding="utf-8")
    assert card == nodeele.load().card
    assert re.findall(r"(\w+) et al.*, (Apache-2.0|MIT)", card) == [
        ("Zouhar", "Apache-2.0"),
        ("Freitag", "Apache-2.0"),
        ("Karpinska", "MIT"),
    ]
    model = load_built_in_model()
    assert not model.scorer.linear_model.has_ngram_weights
    assert not model.weights["words.embeddings"].any()
    assert "sources.npy" in zipfile.ZipFile(BUILT_IN_DIRECTORY / "arrays.npz").namelist()


def test_built_in_weights_are_non_negative_on_the_similarity_features():
    model = load_built_in_model()
    expected_names = {name for group in similarity.GROUPS for name in group.features}
    assert set(model.scaler.layout.feature_names) == expected_names
    assert (model.weights["linear_h.kernel"] >= 0).all()


@pytest.mark.parametrize(
    "corrupt_text",
    [
        lambda text: f"{text} {text}",
        lambda text: text[: len(text) // 2],
        lambda text: f"{text} 42",
        lambda text: f"Δεν {text}",
        lambda text: "",
    ],
    ids=["repeated", "truncated", "number_added", "negated", "empty"],
)
def test_reference_outranks_its_corrupted_copy(corrupt_text):
    references = SAMPLE_TABLE["reference"]
    table = SAMPLE_TABLE.assign(
        translation_a=references, translation_b=references.map(corrupt_text)
    )
    with pytest.warns(nodeele.InputWarning, match="circular"):
        predictions = nodeele.load().predict(table, allow_input_mismatch=True)
    assert set(predictions["winner"]) == {"a"}


def test_paraphrase_outranks_a_changed_number():
    sources, references = ["Take 5 mg daily."], ["Nehmen Sie täglich 5 mg ein."]
    outputs = {"wrong": ["Nehmen Sie täglich 50 mg ein."], "right": ["Täglich 5 mg einnehmen."]}
    result = nodeele.compare(sources, references, outputs, language_pair="en-de")
    assert result.segments["winner"].tolist() == ["b"]


def test_predictions_are_invariant_to_reference_order():
    table = SAMPLE_TABLE.assign(reference_2=SAMPLE_TABLE["translation_b"].str.replace("ο", "ω"))
    reordered_table = table.assign(reference=table["reference_2"], reference_2=table["reference"])
    probabilities = predict_probabilities(table)
    assert probabilities.equals(predict_probabilities(reordered_table))
    assert not probabilities.equals(predict_probabilities(SAMPLE_TABLE))


def test_built_in_model_outperforms_chrf_on_held_out_corpora(data_directory):
    accuracy_leads = []
    for path in [
        *data_directory.glob("data/scored/wmt*.tsv.gz"),
        *data_directory.glob("data/pairs/wmt*.tsv.gz"),
    ]:
        corpus = nodeele.read_corpus(path)
        corpus = corpus.select_pairs(corpus.is_decisive)
        scores = nodeele.feature_table(corpus, features="metrics")
        label_signs = np.where(scores["label"] == "a", 1, -1)
        model_signs = np.sign(predict_probabilities(corpus).to_numpy() - 0.5)
        chrf_signs = np.sign(scores.eval("chrf_a - chrf_b").to_numpy())
        accuracy_leads.append(50 * np.mean((model_signs - chrf_signs) * label_signs))
    assert len(accuracy_leads) == 5
    assert np.mean(accuracy_leads) >= 0.5
    assert min(accuracy_leads) >= -0.5
