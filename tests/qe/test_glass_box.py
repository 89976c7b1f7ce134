import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError, InputWarning, qe_score
from nodeele.metrics.base import apply_metric
from nodeele.options import QeScoreOptions
from nodeele.qe.glass_box import GlassBoxMetric
from support import JUDGED_PATH

pytestmark = pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
JUDGED_TABLE = pd.read_csv(JUDGED_PATH, sep="\t")
SHORT_TABLE = pd.DataFrame(
    {
        "lp": "en-el",
        "source": ["The dose.", "Take one a day", "The dose."],
        "translation": ["Η δόση.", "Πάρτε ένα την ημέρα", "Δόση"],
    }
)
PROMPTS = {
    "marian": {},
    "marian-many": {"prefix": ">>ell<< "},
    "m2m100": {"codes": ("en", "el")},
    "nllb": {"codes": ("eng_Latn", "ell_Grek")},
    "t5": {"prefix": "translate English to Greek: "},
    "t5-gated": {"prefix": "translate English to Greek: "},
}


def make_sample_table(row_count=12):
    table = JUDGED_TABLE.head(row_count).rename(columns={"translation_a": "translation"})
    return table[["lp", "source", "translation"]]


def compute_scores(table, model, **options):
    actual = qe_score(table, mt_model=model, **{"passes": 3, "head": "2,3", **options})
    return actual.filter(like="qe_")


def assert_matches_naive_scorer(table, model, naive_scorer):
    for row, actual in zip(
        table.itertuples(), compute_scores(table, model).to_dict("records"), strict=True
    ):
        expected = naive_scorer.compute_scores(row.source, row.translation, head=(2, 3))
        assert list(actual) == list(expected)
        # D-Combo divides by a small variance.
        assert actual.pop("qe_d_combo") == pytest.approx(expected.pop("qe_d_combo"), rel=5e-3)
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("family", PROMPTS)
def test_scores_match_the_naive_implementation(get_tiny_model, family):
    model = get_tiny_model(family)
    from naive_qe import NaiveScorer

    assert_matches_naive_scorer(SHORT_TABLE, model, NaiveScorer(model, "el", **PROMPTS[family]))


def test_scores_match_the_naive_implementation_on_t5_small(t5_small):
    from naive_qe import NaiveScorer

    table = pd.DataFrame(
        {
            "lp": "en-de",
            "source": ["The Sultan appoints judges and can commute sentences.", "It rains."],
            "translation": ["Der Sultan ernennt Richter und kann pendeln.", "Es regnet."],
        }
    )
    assert_matches_naive_scorer(
        table, t5_small, NaiveScorer(t5_small, "de", "translate English to German: ")
    )
    assert 0.1 < compute_scores(table, t5_small)["qe_d_lex_sim"].min() < 0.95


def test_dropout_masks_have_the_site_rate_and_are_independent(get_tiny_model):
    import torch

    from nodeele.qe.mt.model import DropoutMasks, DropoutSite

    masks = DropoutMasks(0, 30, 20, "cpu")
    first, second = (
        masks.get_mask(DropoutSite(name, 0.1), torch.arange(30), 0, 20, 512) for name in "ab"
    )
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    for one, other in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(one.flatten(), other.flatten())[0, 1]) < 0.01


@pytest.mark.parametrize("family", ["marian", "m2m100", "t5"])
def test_scores_are_invariant_to_batching_and_row_order(get_tiny_model, family, monkeypatch):
    model, table = get_tiny_model(family), make_sample_table(6)
    expected = compute_scores(table, model)
    assert compute_scores(table[::-1], model)[::-1].equals(expected)
    monkeypatch.setattr("nodeele.qe.mt.model.get_batch_token_limit", lambda device: 1)
    pd.testing.assert_frame_equal(compute_scores(table, model), expected, rtol=2e-3, atol=1e-6)


def test_seed_is_reproducible_and_affects_only_dropout_scores(get_tiny_model):
    first, repeated, other = (
        compute_scores(make_sample_table(3), get_tiny_model("t5"), seed=seed) for seed in (5, 5, 6)
    )
    assert first.equals(repeated)
    changed = [name for name in first if not first[name].equals(other[name])]
    assert {"qe_d_tp", "qe_d_var", "qe_d_combo"} <= set(changed)
    assert all(name.startswith("qe_d_") for name in changed)


def test_score_subset_equals_the_full_run(get_tiny_model):
    subset = compute_scores(make_sample_table(3), get_tiny_model("t5"), scores="D-Var, qe_tp")
    assert subset.equals(
        compute_scores(make_sample_table(3), get_tiny_model("t5"))[["qe_tp", "qe_d_var"]]
    )


def test_d_combo_is_nan_if_the_variance_is_zero(get_tiny_model):
    with pytest.warns(InputWarning, match="dropout rate of 0"):
        actual = compute_scores(make_sample_table(3), get_tiny_model("t5-certain"))
    assert actual["qe_d_var"].eq(0).all() and actual["qe_d_combo"].isna().all()
    assert actual["qe_d_tp"].tolist() == pytest.approx(actual["qe_tp"].tolist(), abs=1e-5)


def test_pairs_table_and_line_input_yield_equal_scores(get_tiny_model):
    pairs, options = JUDGED_TABLE.head(4), {"mt_model": get_tiny_model("t5"), "scores": "tp"}
    by_pair = qe_score(pairs, **options)
    assert list(by_pair) == [*pairs, "qe_tp_a", "qe_tp_b"]
    outputs = {"x": pairs["translation_a"], "y": pairs["translation_b"]}
    lines = qe_score(pairs["source"], outputs, language_pair="en-el", **options)
    assert list(lines) == ["lp", "seg_id", "source", "system", "translation", "qe_tp"]
    assert lines["qe_tp"].tolist() == by_pair[["qe_tp_a", "qe_tp_b"]].to_numpy().ravel().tolist()
    assert qe_score(lines, **options)[["input_qe_tp", "qe_tp"]].nunique(axis=1).eq(1).all()


def test_token_columns_match_scores_and_offsets(get_tiny_model):
    row = qe_score(
        SHORT_TABLE, mt_model=get_tiny_model("marian"), scores="tp,softmax_ent", tokens=True
    ).iloc[1]
    cells = [row[name].split() for name in ("tokens", "logprobs", "entropies", "spans")]
    tokens, logprobs, entropies, spans = cells
    assert len(set(map(len, cells))) == 1 and tokens[-1] == "</s>"
    assert np.array(logprobs, float).mean() == pytest.approx(row["qe_tp"], abs=1e-4)
    assert np.array(entropies, float).mean() == pytest.approx(row["qe_softmax_ent"], abs=1e-4)
    actual = [row["translation"][slice(*map(int, span.split("-")))] for span in spans]
    assert actual == [token.strip("▁") for token in tokens[:-1]] + [""]


def test_best_head_is_selected_on_the_development_set_only(get_tiny_model):
    model, table = get_tiny_model("t5"), make_sample_table(30).assign(split=["dev", "test"] * 15)
    heads = qe_score(table, mt_model=model, scores="heads")
    is_dev = table["split"] == "dev"
    table["human_score"] = (-heads["qe_head_2_1"]).where(is_dev, heads["qe_head_1_4"])
    expected = heads["qe_head_2_1"][~is_dev].tolist()
    for options in ({"split": "test"}, {"split": "test", "dev": table[is_dev]}):
        actual = qe_score(table, mt_model=model, scores="ent_best", **options)
        assert actual["qe_ent_best"].tolist() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="not in the test set"):
        qe_score(table, mt_model=model, scores="ent_best", dev=table)
    scored_without_head = qe_score(table.head(1), mt_model=model, passes=2)
    assert (
        "qe_ent_best" not in scored_without_head
        and "dev=" in scored_without_head.attrs["notes"][-1]
    )


@pytest.mark.parametrize(
    ("family", "table", "options", "message"),
    [
        ("t5-latin", SHORT_TABLE, {}, "cannot represent 100% of the letters of the translations"),
        ("t5", SHORT_TABLE.assign(source="今天下雨"), {}, "letters of the sources"),
        (
            "t5",
            SHORT_TABLE.assign(lp="en-de"),
            {},
            "translates en-el, but the language pair is en-de",
        ),
        ("t5", SHORT_TABLE.assign(lp=""), {}, "language_pair='en-de'"),
        (
            "marian",
            SHORT_TABLE.assign(lp="el-en"),
            {},
            "translates en-el, but the language pair is el-en",
        ),
        ("marian-many", SHORT_TABLE.assign(lp="en-de"), {}, "no code for the language de"),
        ("nllb", SHORT_TABLE.assign(lp="en-gr"), {}, "Greek is el"),
        ("marian", SHORT_TABLE.assign(translation="δόση " * 200), {}, "up to 160 tokens.*row 0"),
        ("bert", SHORT_TABLE, {}, "unsupported model_type bert"),
        ("t5", SHORT_TABLE, {"head": "3,1"}, "2 layers of 4 heads"),
        ("t5", SHORT_TABLE, {"head": None, "scores": "ent_best"}, "dev="),
        ("t5", SHORT_TABLE, {"passes": 1}, "from 2"),
        ("t5", SHORT_TABLE, {"scores": "tq"}, "`scores` takes"),
    ],
)
def test_unsupported_input_or_option_is_rejected(get_tiny_model, family, table, options, message):
    with pytest.raises(InputError, match=message):
        compute_scores(table, get_tiny_model(family), **options)


def test_few_unknown_letters_only_emit_a_warning(get_tiny_model):
    table = make_sample_table(2).assign(translation=lambda rows: rows["translation"] + " 東京 </s>")
    with pytest.warns(InputWarning, match="unknown token: 2 of 2"):
        assert compute_scores(table, get_tiny_model("t5"), scores="tp").notna().all(axis=None)


def test_skip_long_leaves_long_texts_unscored(get_tiny_model):
    table = SHORT_TABLE.assign(translation=["δόση " * 200, "δόση", "δόση"])
    actual = compute_scores(table, get_tiny_model("marian"), skip_long=True)
    assert actual.isna().all(axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize("family", ["marian", "nllb", "t5"])
def test_empty_translation_scores_nan(get_tiny_model, family):
    table = SHORT_TABLE.assign(translation=["Η δόση.", "", " "])
    with pytest.warns(InputWarning, match="Empty translations, which get no scores: 2"):
        actual = compute_scores(table, get_tiny_model(family))
    assert actual[1:].isna().all(axis=None)
    assert actual[:1].equals(compute_scores(table[:1], get_tiny_model(family)))
    assert compute_scores(table[1:], get_tiny_model(family), tokens=True).isna().all(axis=None)


def test_marian_model_with_three_letter_codes_rejects_other_language_pairs(
    get_tiny_model, tmp_path
):
    model_directory = shutil.copytree(get_tiny_model("marian"), tmp_path / "model")
    config_path = model_directory / "tokenizer_config.json"
    config = json.loads(config_path.read_text()) | {"source_lang": "eng", "target_lang": "ell"}
    config_path.write_text(json.dumps(config))
    assert compute_scores(SHORT_TABLE, model_directory).equals(
        compute_scores(SHORT_TABLE, get_tiny_model("marian"))
    )
    for language_pair in ("en-de", "el-en", "fr-el"):
        with pytest.raises(InputError, match=f"eng-ell, but the language pair is {language_pair}"):
            compute_scores(SHORT_TABLE.assign(lp=language_pair), model_directory)


def test_missing_weights_are_rejected_and_remote_code_is_not_run(get_tiny_model, tmp_path):
    directory = shutil.copytree(get_tiny_model("t5"), tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"num_decoder_layers": 3}))
    with pytest.raises(InputError, match="is missing the weight tensor"):
        compute_scores(SHORT_TABLE, directory)
    (directory / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote_config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (directory / "config.json").write_text(json.dumps(remote_config))
    with pytest.raises(InputError, match="Cannot load"):
        compute_scores(SHORT_TABLE, directory)
    assert not (tmp_path / "ran").exists()


def test_interrupted_run_resumes_from_the_journal(
    get_tiny_model, run_cli, write_file, tmp_path, monkeypatch
):
    model = get_tiny_model("t5")
    from nodeele.qe.mt.inference import JobRunner

    monkeypatch.setattr("nodeele.qe.mt.model.get_batch_token_limit", lambda device: 1)
    measure_jobs, batches = JobRunner.measure_jobs, []

    def interrupt_third_batch(self, jobs, **options):
        batches.append(jobs)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return measure_jobs(self, jobs, **options)

    monkeypatch.setattr(JobRunner, "measure_jobs", interrupt_third_batch)
    command = (
        "qe",
        "score",
        write_file(make_sample_table(4)),
        "--mt-model",
        model,
        "--passes",
        2,
        "-o",
    )
    status, _, stderr = run_cli(*command, tmp_path / "out.tsv")
    assert status == 130 and "resumes from there" in stderr
    assert not (tmp_path / "out.tsv").exists()
    journal = (tmp_path / "out.tsv.resume").read_bytes()
    assert not any(
        word.encode() in journal for word in JUDGED_TABLE["source"][0].split() if len(word) > 5
    )

    assert run_cli(*command, tmp_path / "out.tsv")[0] == 0
    assert len(batches) == 5 and not (tmp_path / "out.tsv.resume").exists()
    run_cli(*command, tmp_path / "uninterrupted.tsv")
    assert (tmp_path / "out.tsv").read_bytes() == (tmp_path / "uninterrupted.tsv").read_bytes()


@pytest.mark.parametrize("change", [{"seed": 1}, {"passes": 4}, {"prefix": "say: "}, "model"])
def test_journal_entries_of_other_settings_are_not_reused(get_tiny_model, tmp_path, change):
    compute_scores(SHORT_TABLE, get_tiny_model("t5"), resume=tmp_path / "journal")
    model, options = (
        (get_tiny_model("t5-gated"), {}) if change == "model" else (get_tiny_model("t5"), change)
    )
    resumed = compute_scores(SHORT_TABLE, model, resume=tmp_path / "journal", **options)
    assert resumed.equals(compute_scores(SHORT_TABLE, model, **options))


def test_missing_extra_error_states_the_install_command(write_file, tmp_path):
    program = "import sys, nodeele.cli.main as m; sys.modules['torch'] = None; sys.exit(m.main())"
    arguments = (
        "qe",
        "score",
        write_file(SHORT_TABLE),
        "--mt-model",
        "any",
        "-o",
        tmp_path / "out.tsv",
    )
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert process.returncode == 2 and b'pip install ".[pretrained]"' in process.stderr


def test_t5_small_tp_correlates_with_mlqe_ratings(t5_small, mlqe_directory):
    table = mlqe_directory / "en-de" / "test20.ende.df.short.tsv"
    scored = qe_score(table, mt_model=t5_small, scores="tp", language_pair="en-de")
    assert nodeele.qe_evaluate(scored).to_frame()["r"].item() >= 0.29
    with pytest.raises(InputError, match="cannot represent"):
        qe_score(SHORT_TABLE, mt_model=t5_small, prefix="translate English to Greek: ")


def test_journal_with_legacy_schema_is_ignored_and_then_extended(get_tiny_model, tmp_path):
    journal_path, expected = (
        tmp_path / "out.tsv.resume",
        compute_scores(SHORT_TABLE, get_tiny_model("t5")),
    )
    compute_scores(SHORT_TABLE, get_tiny_model("t5"), resume=journal_path)
    # Even an old row with the key of a current job must not be read.
    with closing(sqlite3.connect(journal_path)) as connection:
        connection.executescript("""
            CREATE TABLE nodeele (key TEXT PRIMARY KEY, value TEXT);
            INSERT INTO nodeele SELECT lower(hex(key)), '[[[-9], [9], [[9]], [], []]]' FROM entries;
            DROP TABLE entries;
        """)
    for is_resumed in (False, True):
        actual = compute_scores(SHORT_TABLE, get_tiny_model("t5"), resume=journal_path)
        assert actual.equals(expected)
        assert any("earlier run: 2" in note for note in actual.attrs["notes"]) == is_resumed


def test_unrecognised_or_corrupt_journal_is_rejected_and_left_unchanged(
    get_tiny_model, write_file, tmp_path
):
    with closing(sqlite3.connect(tmp_path / "notes.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    text_path = write_file("some text " * 100, "notes.txt")
    for path, message in [
        (tmp_path / "notes.db", "foreign database schema"),
        (text_path, "not a database"),
    ]:
        original_bytes = path.read_bytes()
        with pytest.raises(InputError, match=f"{message}.*Move or delete"):
            compute_scores(SHORT_TABLE, get_tiny_model("t5"), resume=path)
        assert path.read_bytes() == original_bytes


@pytest.mark.parametrize(("score_name", "higher_is_better"), [("tp", True), ("d_var", False)])
def test_glass_box_metric_implements_the_metric_protocol(
    get_tiny_model, score_name, higher_is_better
):
    table = SHORT_TABLE.assign(translation=["Η δόση.", "", "Δόση"]).set_axis([5, 5, 1])
    options = {"mt_model": get_tiny_model("t5"), "scores": score_name, "passes": 3}
    metric = GlassBoxMetric(QeScoreOptions(**options))
    scores, expected = (
        apply_metric(metric, table.assign(references=[()] * 3)),
        qe_score(table, tokens=True, **options),
    )
    assert (metric.name, metric.higher_is_better) == (f"qe_{score_name}", higher_is_better)
    assert metric.signature.endswith("passes=3,seed=0")
    np.testing.assert_equal(scores.values, expected[metric.name].to_numpy())
    assert list(scores.failed_rows) == [1]
    offsets, logprobs = (expected[name].iloc[0].split() for name in ("spans", "logprobs"))
    uncertain = [o for o, p in zip(offsets, logprobs, strict=True) if float(p) < np.log(0.1)]
    assert uncertain and [f"{span.start}-{span.end}" for span in scores.spans[0]] == uncertain
