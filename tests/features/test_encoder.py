import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError, InputWarning
from nodeele.features.encoder import DEFAULT_ENCODER, ENCODER_FEATURES, extraction, identify_encoder
from nodeele.features.encoder.extraction import FeatureCache
from nodeele.models import storage
from support import JUDGED_PATH, compute_accuracy, make_pairs_table, run_logistic_cv, swap_sides

pytestmark = pytest.mark.filterwarnings("ignore:The built-in judge learned")
SAMPLE = pd.read_csv(JUDGED_PATH, sep="\t")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NODEELE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def encoder(get_tiny_model):
    return get_tiny_model("bert-deep")


@pytest.fixture
def encoding_counts(encoder, monkeypatch):
    """Return a counter of the encoder's forward passes by text."""
    from nodeele.features.encoder.model import Encoder

    counts, compute_hidden_states = Counter(), Encoder.compute_hidden_states

    def count_texts(self, texts, quarters):
        counts.update(texts)
        return compute_hidden_states(self, texts, quarters)

    monkeypatch.setattr(Encoder, "compute_hidden_states", count_texts)
    return counts


def extract_table(table, encoder, **options):
    features = nodeele.feature_table(table, features="metrics", encoder=encoder, **options)
    return features[
        [f"{n}_{side}" for n in ENCODER_FEATURES for side in "ab" if f"{n}_a" in features]
    ]


def test_encoder_features_match_naive_implementation(encoder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    network = transformers.AutoModel.from_pretrained(encoder).requires_grad_(False)
    row = {"source": "take it", "reference": "πάρτε το", "translation_a": "το πήρα εγώ"}
    features = extract_table(SAMPLE[:1].assign(**row), encoder).iloc[0]

    def normalise_vectors(vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    for layer in (1, 2, 3, 4):
        states = {
            name: network(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
            .hidden_states[layer][0]
            .numpy()
            for name, text in row.items()
        }
        for other in ("source", "reference"):
            actual, target = states["translation_a"], states[other]
            cosines = normalise_vectors(actual[1:-1]) @ normalise_vectors(target[1:-1]).T
            expected = {
                "precision": cosines.max(axis=1).mean(),
                "recall": cosines.max(axis=0).mean(),
                "nothing_added": -np.log(0.05 + ((1 - cosines.max(axis=1)) ** 2).sum()),
                "nothing_lost": -np.log(0.05 + ((1 - cosines.max(axis=0)) ** 2).sum()),
                "cosine": normalise_vectors(actual[1:-1].mean(0))
                @ normalise_vectors(target[1:-1].mean(0)),
                "head_cosine": normalise_vectors(actual[0]) @ normalise_vectors(target[0]),
            }
            for name, value in expected.items():
                assert features[f"{other}_{name}_{layer}_a"] == pytest.approx(value, abs=0.02)


def test_each_distinct_text_is_encoded_once_and_cached(encoder, encoding_counts, monkeypatch):
    monkeypatch.setattr(extraction, "_CHUNK_BYTE_COUNT", 500)
    table = pd.concat(
        [SAMPLE[:20], SAMPLE[:20].assign(lp="en-de", source=SAMPLE["source"][20:40].array)]
    )
    first = extract_table(table, encoder, allow_input_mismatch=True)
    assert set(encoding_counts.values()) == {1}
    encoding_counts.clear()
    assert (
        extract_table(table, encoder, allow_input_mismatch=True).equals(first)
        and not encoding_counts
    )
    extract_table(SAMPLE[:1].assign(translation_b="νέο"), encoder)
    assert set(encoding_counts) == {"νέο", *SAMPLE.loc[0, ["source", "reference"]]}


def test_cache_key_includes_source_reference_and_encoder(encoder, get_tiny_model):
    table = SAMPLE[:2]
    first = extract_table(table, encoder)
    for changed in ({"source": "other"}, {"reference": "άλλο"}):
        assert not extract_table(table.assign(**changed), encoder).equals(first)
    assert not extract_table(table, get_tiny_model("bert")).equals(first)


def test_fingerprint_includes_window_size(encoder, tmp_path):
    settings = shutil.copytree(encoder, tmp_path / "copy") / "tokenizer_config.json"
    first = extract_table(SAMPLE[:2], encoder)
    assert identify_encoder(settings.parent).fingerprint == identify_encoder(encoder).fingerprint
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_max_length": 8}))
    assert not extract_table(SAMPLE[:2], settings.parent).equals(first)


def test_encoder_features_are_independent_of_batch(encoder, monkeypatch):
    monkeypatch.setenv("NODEELE_CACHE_MB", "0")
    single, batched = extract_table(SAMPLE[7:8], encoder), extract_table(SAMPLE[:30], encoder)[7:8]
    continuous = [name for name in single if "_order_" not in name]
    assert single[continuous].to_numpy() == pytest.approx(batched[continuous].to_numpy(), abs=2e-3)
    assert not FeatureCache().path.exists()


def test_encoder_does_not_truncate_long_text(encoder):
    reference = "alpha beta " * 100
    texts = {"translation_a": f"{reference}end", "translation_b": f"{reference}ΞΨΩ"}
    features = extract_table(SAMPLE[:1].assign(reference=f"{reference}end", **texts), encoder).iloc[
        0
    ]
    assert features["reference_nothing_added_4_a"] > features["reference_nothing_added_4_b"] + 0.1


def test_encoder_features_are_finite_for_empty_text_and_special_tokens(encoder):
    table = SAMPLE[:3].assign(translation_a=["", "[SEP] [PAD]", "😀"])
    assert np.isfinite(extract_table(table, encoder).to_numpy()).all()


def test_encoder_features_take_maximum_over_references(encoder):
    table = SAMPLE[:3].assign(reference_2=SAMPLE["translation_a"][:3])
    assert extract_table(table, encoder)["reference_recall_2_a"].to_numpy() == pytest.approx(
        1, abs=1e-3
    )


def test_no_reference_selects_only_source_features(encoder):
    features = extract_table(SAMPLE[:3].drop(columns="reference"), encoder, no_reference=True)
    assert features.equals(extract_table(SAMPLE[:3], encoder).filter(like="source_"))


def test_feature_set_with_encoder_features_requires_encoder(write_file, get_tiny_model):
    path = write_file('include = ["chrf", "source_recall_4"]', "custom.toml")
    with pytest.raises(InputError, match=r"Pass .*encoder"):
        nodeele.feature_table(SAMPLE[:2], features=path)
    features = nodeele.feature_table(SAMPLE[:2], features=path, encoder=get_tiny_model("bert"))
    assert list(features.filter(regex="(chrf|recall.*)_a")) == ["chrf_a", "source_recall_4_a"]


def test_cache_evicts_least_recently_used_entries_at_size_limit(monkeypatch):
    monkeypatch.setenv("NODEELE_CACHE_MB", "1")
    cache = FeatureCache()
    for batch in range(20):
        cache.put_entries({f"{batch}.{n}".encode(): bytes(1700) for n in range(100)})
        assert cache.get_entries([b"0.0"]) and cache.path.stat().st_size <= 1_000_000
    assert list(cache.get_entries([b"1.0", b"19.99"])) == [b"19.99"]
    assert cache.path.parent.stat().st_mode & 0o077 == 0


def test_corrupt_cache_warns_and_recomputes_features(encoder, monkeypatch):
    expected = extract_table(SAMPLE[:3], encoder)
    FeatureCache().path.write_bytes(b"not a database" * 100)
    with pytest.warns(InputWarning, match="cannot be used"):
        assert extract_table(SAMPLE[:3], encoder).equals(expected)
    monkeypatch.setenv("NODEELE_CACHE_MB", "1GB")
    with pytest.raises(InputError, match="non-negative integer"):
        extract_table(SAMPLE[:3], encoder)


def test_saved_judge_verifies_encoder_fingerprint(
    encoder, get_tiny_model, tmp_path, run_cli, write_file
):
    original, moved, model = tmp_path / "encoder", tmp_path / "moved", tmp_path / "judge"
    shutil.copytree(encoder, original)
    assert (
        run_cli("train", write_file(make_pairs_table(40)), "--encoder", original, "-o", model)[0]
        == 0
    )
    recorded = json.loads((model / "manifest.json").read_text())["provenance"]["encoder"]
    assert recorded == {
        "name": str(original),
        "revision": "",
        "fingerprint": identify_encoder(original).fingerprint,
    }
    table = make_pairs_table(20, seed=1)
    expected = nodeele.load(model).predict(table)
    assert compute_accuracy(expected) > 0.9

    original.rename(moved)
    assert nodeele.load(model, encoder=moved).predict(table).equals(expected)
    command = ["predict", write_file(make_pairs_table(3, seed=2)), "--model", model, "-o", "-"]
    status, _, errors = run_cli(*command)
    assert status == 2 and "--encoder" in errors
    shutil.copytree(get_tiny_model("bert"), original)
    for options in ([], ["--encoder", original], ["--encoder", "default"]):
        status, _, errors = run_cli(*command, *options)
        assert status == 2 and "fingerprint" in errors


def test_invalid_encoder_raises_input_error(get_tiny_model, tmp_path, judge):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(get_tiny_model("bert") / name, tmp_path)
    for name, message in {
        get_tiny_model("t5"): "encoder-decoder model",
        tmp_path: "tokenizer",
        tmp_path / "missing": "Cannot load",
        "": "Cannot load",
    }.items():
        with pytest.raises(InputError, match=message):
            extract_table(SAMPLE[:1], name)
    with pytest.raises(InputError, match="No built-in judge uses"):
        nodeele.load(encoder=get_tiny_model("bert"))
    with pytest.raises(InputError, match="trained with no encoder"):
        nodeele.compare(SAMPLE, judge=judge, encoder="default")


def test_built_in_encoder_judge_has_pinned_revision_and_bounded_size():
    judge = nodeele.load(encoder="default")
    assert judge.encoder == "sentence-transformers/LaBSE@836121a0"
    assert (storage.BUILT_IN_ENCODER_DIRECTORY / "README.md").read_text(
        encoding="utf-8"
    ) == judge.card
    assert (
        sum(path.stat().st_size for path in storage.BUILT_IN_ENCODER_DIRECTORY.iterdir())
        < 2_000_000
    )
    assert not storage.load_built_in_model(with_encoder=True).scorer.linear_model.has_ngram_weights


def make_paraphrase_table():
    """Return pairs in which A has a synonym of a reference word, and B a similar wrong word."""
    nouns = {
        "Arzt": ("doctor", "physician", "donkey"),
        "Anwalt": ("lawyer", "attorney", "lawn"),
        "Film": ("film", "movie", "filter"),
        "Laden": ("shop", "store", "sheep"),
        "Wagen": ("car", "automobile", "carp"),
        "Fehler": ("mistake", "error", "mistletoe"),
    }
    templates = {"Wo ist der {}?": "Where is the {}?", "Der {} ist hier.": "The {} is here."}
    rows = [
        ["de-en", german.format(word), *map(english.format, translations), "a"]
        for word, translations in nouns.items()
        for german, english in templates.items()
    ]
    return pd.DataFrame(
        rows, columns=["lp", "source", "reference", "translation_a", "translation_b", "label"]
    )


def run_learning_curve(table, encoder):
    # These labels disagree with chrF, so the label mapping must be explicit.
    corpus = nodeele.read_corpus(table, labels="a=a,b=b")
    return run_logistic_cv(
        corpus, folds=2, models="nodeele_no_lstm", encoder=encoder, learning_curve=True
    )


def test_pretrained_encoder_ranks_synonym_above_wrong_word(minilm):
    features = extract_table(make_paraphrase_table(), minilm)
    for other in ("reference", "source"):
        assert (features[f"{other}_recall_4_a"] > features[f"{other}_recall_4_b"]).all()
    report = run_learning_curve(make_paraphrase_table(), minilm)
    name, revision = report.to_dict()["signature"]["encoder"].split("@")
    assert (name, len(revision)) == (minilm, 8)
    assert report.to_dict()["signature"]["start"] == "built-in"


def test_built_in_encoder_judge_outperforms_plain_judge_on_paraphrases(labse):
    judge, table = nodeele.load(encoder="default"), make_paraphrase_table()
    assert DEFAULT_ENCODER.load_model().full_fingerprint == DEFAULT_ENCODER.fingerprint
    predictions = judge.predict(table)
    assert (
        compute_accuracy(predictions) > 0.8 > 0.5 > compute_accuracy(nodeele.load().predict(table))
    )
    assert judge.predict(swap_sides(table))["p_nodeele"].equals(1 - predictions["p_nodeele"])
    report = run_learning_curve(table, "default")
    assert report.to_dict()["signature"]["start"] == "built-in-encoder"
    assert report.learning_curve["accuracy"][0] == compute_accuracy(predictions)


def test_built_in_encoder_judge_prefers_reference_to_corrupted_copy(labse):
    table = SAMPLE[::10].assign(translation_a=SAMPLE["reference"])
    corrupted = pd.concat(
        table.assign(translation_b=table["reference"].map(template.format))
        for template in ("{0} {0}", "{0:.25}", "{0} 42", "Δεν {0}", "")
    )
    predictions = nodeele.load(encoder="default").predict(corrupted, allow_input_mismatch=True)
    assert list(predictions["winner"]) == ["a"] * len(corrupted)


def test_cached_comparison_does_not_import_torch(labse, run_cli, write_file):
    arguments = ["compare", str(write_file(SAMPLE[:10])), "--encoder", "default", "--json", "-"]
    first = json.loads(run_cli(*arguments)[1])
    assert first["signature"]["encoder"] == DEFAULT_ENCODER.label
    code = f"from nodeele.cli.main import main; main({arguments})"
    code += "; import sys; sys.exit('torch' in sys.modules)"
    second = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert json.loads(second.stdout) == first
