import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError, InputWarning, qe_score, qe_train
from nodeele.metrics.base import apply_metric
from nodeele.qe.estimators import light
from nodeele.qe.estimators.estimator import Estimator
from nodeele.qe.estimators.light import _count_character_ngrams, _count_hashed_terms
from support import VOCABULARY, sample_words

SAVED_DIRECTORY = Path(__file__).parent / "saved"


def make_rated_table(size=200, seed=0, signal="logprobs"):
    """Return a table whose `human_score` depends on `signal`: "logprobs", "word" or "" (noise)."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(size):
        quality, tokens = rng.random(), sample_words(rng, 4)
        if signal == "word":
            quality = round(quality)
            tokens[rng.integers(4)] = ["xxxx", "zzzz"][quality]
        surprisal = 2 - 2 * quality if signal == "logprobs" else 1
        rows.append(
            {
                "lp": "en-el",
                "doc_id": f"d{seed}-{index // 4}",
                "source": " ".join(sample_words(rng, 4)),
                "translation": " ".join(tokens),
                "human_score": 100 * quality,
                "tokens": " ".join(tokens),
                "logprobs": " ".join(f"{-v:.3f}" for v in surprisal + rng.random(5) / 2),
            }
        )
    return pd.DataFrame(rows)


def compute_r(estimator, table):
    return qe_score(table, estimator=estimator)[estimator.name].corr(table["human_score"])


@pytest.fixture(scope="module")
def light_estimator():
    return qe_train(make_rated_table())


def test_light_estimator_learns_from_logprobs_words_and_scores(light_estimator):
    unseen = make_rated_table(seed=1)
    assert compute_r(light_estimator, unseen) > 0.9 and light_estimator.held_out_r > 0.9
    errors = qe_score(unseen, estimator=light_estimator)["qe_light"] - unseen["human_score"]
    assert errors.abs().mean() < 10
    by_word = [
        make_rated_table(seed=n, signal="word").drop(columns=["tokens", "logprobs"]) for n in (0, 1)
    ]
    assert compute_r(qe_train(by_word[0]), by_word[1]) > 0.8
    by_score = [
        make_rated_table(seed=n, signal="").assign(qe_x=lambda t: -t["human_score"]) for n in (0, 1)
    ]
    estimator = qe_train(by_score[0], use_scores="qe_*", name="mine")
    assert compute_r(estimator, by_score[1]) > 0.8 and estimator.name == "qe_mine"
    with pytest.raises(InputError, match="from the input: qe_x"):
        qe_score(unseen, estimator=estimator)
    with pytest.warns(InputWarning, match="no estimate: 1"):
        actual = qe_score(unseen.head(2).assign(qe_x=[-5, None]), estimator=estimator)
    assert actual["qe_mine"].isna().tolist() == [False, True]


def test_scoring_model_logprobs_do_not_replace_engine_logprobs(light_estimator, get_tiny_model):
    table, options = (
        make_rated_table(5, seed=1),
        {"mt_model": get_tiny_model("t5"), "scores": "tp", "estimator": light_estimator},
    )
    assert qe_score(table, **options)["qe_light"].equals(
        qe_score(table, estimator=light_estimator)["qe_light"]
    )
    with pytest.raises(InputError, match="cannot replace"):
        qe_score(table.drop(columns="logprobs"), **options)


def test_tree_traversal_matches_scikit_learn(monkeypatch):
    from sklearn.ensemble import ExtraTreesRegressor

    forests, fit = [], ExtraTreesRegressor.fit
    monkeypatch.setattr(ExtraTreesRegressor, "fit", lambda *a: forests.append(a[0]) or fit(*a))
    rng, table = np.random.default_rng(0), make_rated_table()
    inputs = light.Inputs.from_translations(table, pd.DataFrame(rng.normal(size=(200, 5))))
    arrays = light.fit(inputs, rng.normal(size=200), np.arange(200), seed=0)
    arrays |= {"weights": 0 * arrays["weights"], "intercept": 0}
    (actual,) = light.predict(inputs, [arrays], [np.arange(200)])
    assert 2 * actual == pytest.approx(
        forests[0].predict(light._scale_statistics(inputs, arrays)), abs=1e-6
    )


def test_training_rows_get_out_of_fold_estimates():
    noise = make_rated_table(signal="")
    estimator = qe_train(noise)
    assert (
        abs(compute_r(estimator, noise)) < 0.2
        and "not clearly better than chance" in estimator.notes[-1]
    )
    assert compute_r(estimator, noise) == pytest.approx(estimator.held_out_r)


def test_training_uses_only_the_train_split():
    table = make_rated_table().assign(split=["train", "train", "dev", "test"] * 50)
    changed = table.assign(human_score=table["human_score"].where(table["split"] == "train", 0))
    first, second = (
        qe_score(table, estimator=qe_train(t))["qe_light"] for t in (table, changed[::-1])
    )
    assert first.equals(second)


def test_commands_train_save_and_apply_an_estimator(light_estimator, run_cli, write_file, tmp_path):
    directory, unseen = tmp_path / "estimator", make_rated_table(30, seed=2)
    status, stdout, _ = run_cli("qe", "train", write_file(make_rated_table()), "-o", directory)
    assert status == 0 and "r = 0.9" in stdout
    log = write_file("\n".join(unseen["logprobs"]), "log")
    texts_path = write_file(unseen.drop(columns=["tokens", "logprobs"]), "texts.tsv")
    status, _, stderr = run_cli(
        "qe", "score", texts_path, "--logprobs", log, "--estimator", directory, "-o", "-"
    )
    assert status == 2 and "no tokens" in stderr
    run_cli("qe", "score", write_file(unseen), "--estimator", directory, "-o", tmp_path / "out.tsv")
    actual = pd.read_csv(tmp_path / "out.tsv", sep="\t")["qe_light"]
    assert actual.tolist() == pytest.approx(
        qe_score(unseen, estimator=light_estimator)["qe_light"].tolist()
    )

    arrays = zipfile.ZipFile(directory / "arrays.npz")
    stored = [*map(Path.read_bytes, directory.iterdir()), *map(arrays.read, arrays.namelist())]
    corpus_words = [word.encode() for word in VOCABULARY if word not in "trigrams"]
    assert not [word for word in corpus_words if any(word in part for part in stored)]
    with pytest.raises(InputError, match="is not a model"):
        nodeele.load(directory)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"logprobs": "-7 -8 -7 -9 -8"}, "another engine"), ({"lp": "en-de"}, "pair is en-de")],
)
def test_estimator_rejects_other_engine_or_language_pair(light_estimator, columns, message):
    table = make_rated_table(30, seed=2).assign(**columns)
    with pytest.raises(InputError, match=message):
        qe_score(table, estimator=light_estimator)
    with pytest.warns(InputWarning, match=message):
        assert (
            qe_score(table, estimator=light_estimator, allow_input_mismatch=True)[
                "qe_light"
            ].count()
            == 30
        )


def test_estimator_only_warns_about_moderate_tp_shift(light_estimator):
    with pytest.warns(InputWarning, match="TP averages -2.00"):
        qe_score(
            make_rated_table(30, seed=2).assign(logprobs="-2 -2 -2 -2 -2"),
            estimator=light_estimator,
        )


def test_training_rejects_penalties_unless_direction_is_stated():
    table = make_rated_table(60)
    penalties = table.assign(human_score=100 - table["human_score"])
    with pytest.raises(InputError, match=r"negatively with TP.*lower_is_better=True"):
        qe_train(penalties)
    assert compute_r(qe_train(penalties, lower_is_better=True), make_rated_table(seed=1)) > 0.8
    texts = table.drop(columns=["tokens", "logprobs"])
    with pytest.raises(InputError, match="negatively with TP"):
        qe_train(texts.assign(qe_tp=-texts["human_score"]))
    with pytest.raises(InputError, match="50% of its values are 0"):
        qe_train(texts.assign(human_score=[0, 0, 0, 1, 5, 25] * 10))


def test_format_1_estimator_reproduces_its_stored_scores():
    table = pd.read_csv(SAVED_DIRECTORY / "format-1.tsv", sep="\t")
    actual = qe_score(table, estimator=SAVED_DIRECTORY / "format-1")
    assert actual["qe_light"].tolist() == pytest.approx(table["qe_light"].tolist(), abs=1e-3)


@pytest.mark.parametrize(("option", "family"), [("encoder", "bert"), ("mt_model", "marian")])
def test_recurrent_estimator_learns_from_frozen_vectors(get_tiny_model, tmp_path, option, family):
    model = shutil.copytree(get_tiny_model(family), tmp_path / "pretrained")
    trained = qe_train(make_rated_table(400, signal="word"), **{option: model})
    trained.save(tmp_path / "estimator")
    loaded, unseen = nodeele.load_estimator(tmp_path / "estimator"), make_rated_table(50, 1, "word")
    unseen.loc[0, "translation"] = " ".join(VOCABULARY[:12])
    assert loaded.name == {"bert": "qe_birnn", "marian": "qe_predest"}[family]
    scores = qe_score(unseen, estimator=loaded)[loaded.name]
    assert scores.corr(unseen["human_score"]) > 0.6
    unbatched_score = qe_score(unseen.tail(1), estimator=trained)[loaded.name].item()
    assert unbatched_score == pytest.approx(scores.iloc[-1], abs=0.1)

    manifest = json.loads((tmp_path / "estimator" / "manifest.json").read_text())
    manifest["recipe"]["fingerprint"] = "0" * 8
    (tmp_path / "estimator" / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="was trained with 00000000"):
        qe_score(unseen, estimator=tmp_path / "estimator")


def test_encoder_does_not_truncate_a_long_text(get_tiny_model):
    model = get_tiny_model("bert")
    from nodeele.features.encoder.model import Encoder

    long, short = Encoder(model).compute_token_vectors(["a " * 100, "a"], lambda *_: None)
    # Four windows, each with its opening and closing token.
    assert (len(long), len(short)) == (108, 3)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_rated_table(20), {}, "at least 30 sources"),
        (make_rated_table().assign(human_score=1), {}, "non-constant human_score"),
        (make_rated_table(), {"kind": "predest"}, "requires `mt_model`"),
        (make_rated_table(), {"kind": "light", "encoder": "x"}, "`encoder` requires kind='birnn'"),
        (make_rated_table(), {"name": "mine_a"}, "must not end in"),
        (make_rated_table(), {"split": "train"}, "no split 'train'"),
        (make_rated_table().assign(split=["dev", "test"] * 100), {}, "no train split"),
        (make_rated_table().assign(split="test20"), {}, "no train split"),
    ],
)
def test_invalid_training_input_is_rejected(table, options, message):
    with pytest.raises(InputError, match=message):
        qe_train(table, **options)


def test_per_word_ngram_counts_equal_per_text_counts():
    texts = ["ΟΔΟΣ οδός, a a", "", "İstanbul 北京大学 x", "a"]
    expected = _count_hashed_terms(texts, analyzer="char_wb", ngram_range=(2, 4))
    assert (_count_character_ngrams(texts) != expected).nnz == 0


def test_estimator_trained_on_cv_rows_does_not_inflate_accuracy(monkeypatch):
    systems = [
        make_rated_table(150, seed, signal="").assign(system=f"s{seed}") for seed in range(3)
    ]
    segments = systems[0][["doc_id", "source"]].assign(reference=make_rated_table(150, 9)["source"])
    table = pd.concat([rows.assign(**segments) for rows in systems], ignore_index=True)
    table = table.drop(columns=["tokens", "logprobs"])
    estimator = qe_train(table)

    def compute_cv_accuracies():
        corpus = nodeele.read_corpus(qe_score(table, estimator=estimator), higher_is_better=True)
        report = nodeele.cross_validate(corpus, 3, models="logistic", use_scores="qe_light")
        return report.to_frame()["accuracy"][["qe_light", "logistic"]]

    # The ratings are noise, so any accuracy above chance is leakage.
    assert compute_cv_accuracies().max() < 0.58
    # The control: in-sample predictions do leak.
    monkeypatch.setattr(Estimator, "_get_folds", lambda self, sources: np.full(len(sources), -1))
    assert compute_cv_accuracies().min() > 0.68


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_estimator_implements_the_metric_protocol(light_estimator):
    table = make_rated_table(3, seed=1).set_axis([7, 7, 2])
    table["logprobs"] = ["-1 -3 -1 -5 -1", "", "-1 -1 -1 -1 -1"]
    expected = qe_score(table, estimator=light_estimator)["qe_light"]
    table["references"] = [()] * 3
    scores = apply_metric(light_estimator, table)
    np.testing.assert_equal(scores.values, expected.to_numpy())
    assert list(scores.failed_rows) == [1] and list(scores.spans) == [0]
    text = table["translation"].iloc[0]
    actual_spans = [(text[span.start : span.end], span.severity) for span in scores.spans[0]]
    assert actual_spans == [(text.split()[1], "minor"), (text.split()[3], "major")]
    assert light_estimator.higher_is_better and light_estimator.signature.startswith("light@")
    with pytest.raises(InputError, match="row 0: the language pair is en-de"):
        apply_metric(light_estimator, table.assign(lp="en-de"))
