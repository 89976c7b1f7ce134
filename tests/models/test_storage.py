import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.file_io import outputs
from support import (
    FEATURES,
    VOCABULARY,
    compute_accuracy,
    make_pairs_table,
    make_scored_table,
    make_word_order_table,
)

SAVED_DIRECTORY = Path(__file__).parent / "saved"


@pytest.fixture
def model_directory(judge, tmp_path):
    judge.save(tmp_path / "model")
    return tmp_path / "model"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def edit_manifest(directory, **changes):
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | changes))


def test_save_and_load_round_trip_preserves_predictions_and_bytes(order_judge, tmp_path):
    order_judge.save(tmp_path / "first")
    loaded, table = nodeele.load(tmp_path / "first"), make_word_order_table(30, seed=3)
    assert loaded.predict(table).equals(order_judge.predict(table))
    loaded.save(tmp_path / "second")
    for path, content in read_files(tmp_path / "first").items():
        assert (tmp_path / "second" / path.name).read_bytes() == content


@pytest.mark.filterwarnings("ignore:.*lack a score")
@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-4"])
def test_each_format_version_reproduces_its_recorded_predictions(name, tmp_path):
    table = pd.read_csv(SAVED_DIRECTORY / f"{name}.tsv", sep="\t")
    nodeele.load(SAVED_DIRECTORY / name).save(tmp_path / "again")
    for directory in (SAVED_DIRECTORY / name, tmp_path / "again"):
        actual = nodeele.load(directory).predict(table)["p_nodeele"]
        assert actual.tolist() == pytest.approx(table["p_nodeele"].tolist(), abs=1e-4)


def test_saved_model_retains_its_glossary(tmp_path):
    # Only the glossary feature distinguishes the two sides.
    def make_term_table(seed):
        rows, terms = make_pairs_table(80, seed), [f"term{seed}x{n}" for n in range(80)]
        for side in "ab":
            ending = np.where(rows["label"] == side, "p", "q")
            rows[f"translation_{side}"] = rows["reference"] + " " + terms + "yy" + ending
        return rows.assign(source=rows["source"] + " " + terms), {t: f"{t}yyp" for t in terms}

    (table, terms), (test_table, test_terms) = make_term_table(0), make_term_table(1)
    nodeele.train(table, features="metrics", glossary=terms | test_terms).save(tmp_path)
    judge = nodeele.load(tmp_path)
    assert compute_accuracy(judge.predict(test_table)) == 1
    assert "holds the glossary, with 160 entries" in judge.card


def test_model_directory_contains_no_words_system_names_or_paths(model_directory):
    assert sorted(path.name for path in model_directory.iterdir()) == [
        "README.md",
        "arrays.npz",
        "manifest.json",
        "network.onnx",
    ]
    arrays = zipfile.ZipFile(model_directory / "arrays.npz")
    stored_bytes = b"".join(
        [*read_files(model_directory).values(), *map(arrays.read, arrays.namelist())]
    )
    words = [word for word in VOCABULARY if word not in " ".join(FEATURES)]
    private_strings = [*words, "north", "south", str(model_directory.parent), "site-packages"]
    assert [text for text in private_strings if text.encode() in stored_bytes] == []


def test_load_rejects_a_pickled_array_without_executing_it(model_directory, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    buffer = io.BytesIO()
    np.savez(
        buffer, **dict(np.load(model_directory / "arrays.npz")) | {"cues": np.array([Payload()])}
    )
    (model_directory / "arrays.npz").write_bytes(buffer.getvalue())
    hashes = {
        p.name: hashlib.sha256(content).hexdigest()
        for p, content in read_files(model_directory).items()
    }
    edit_manifest(model_directory, sha256=hashes)
    with pytest.raises(InputError, match="pickle"):
        nodeele.load(model_directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda path: (path / "network.onnx").write_bytes(b"x"), "SHA-256 of network.onnx"),
        (lambda path: (path / "arrays.npz").unlink(), "is corrupt"),
        (lambda path: (path / "manifest.json").write_text("[]"), "is not a model"),
        (lambda path: edit_manifest(path, format_version=5), "Upgrade"),
        (lambda path: edit_manifest(path, features=["chrf"]), "do not match"),
        (lambda path: edit_manifest(path, features=["new"]), "unsupported value new"),
    ],
)
def test_load_error_names_the_corruption(model_directory, corrupt_model, message):
    corrupt_model(model_directory)
    with pytest.raises(InputError, match=message):
        nodeele.load(model_directory)


def test_save_replaces_a_model_without_leaving_temporary_files(model_directory, order_judge):
    order_judge.save(model_directory)
    assert nodeele.load(model_directory).card == order_judge.card
    assert list(model_directory.parent.iterdir()) == [model_directory]


@pytest.mark.parametrize("name", ["thesis.txt", "README.md", "manifest.json"])
def test_save_rejects_a_destination_that_is_not_a_model(judge, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for destination in (tmp_path, tmp_path / name, tmp_path / name / "inside"):
        with pytest.raises(InputError):
            judge.save(destination)
    assert read_files(tmp_path) == {tmp_path / name: b"{}"}


def test_save_rejects_a_model_directory_with_an_extra_file(judge, model_directory):
    (model_directory / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        judge.save(model_directory)


def copy_saved_directory(name, tmp_path):
    source = (
        SAVED_DIRECTORY.parents[1] / "qe/saved/format-1"
        if name == "estimator"
        else SAVED_DIRECTORY / name
    )
    return shutil.copytree(source, tmp_path / "model")


def load_saved_directory(name, directory):
    return (nodeele.load_estimator if name == "estimator" else nodeele.load)(directory)


def edit_manifest_value(directory, key, transform):
    manifest = parent = json.loads((directory / "manifest.json").read_text())
    *parent_keys, last_key = key.split(".")
    for parent_key in parent_keys:
        parent = parent[parent_key]
    parent[last_key] = transform(parent.get(last_key))
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-4", "estimator"])
@pytest.mark.parametrize(
    "reorder", [lambda n: n[::-1], lambda n: [n[1], n[0], *n[2:]], lambda n: [n[0], n[0], *n[2:]]]
)
def test_reordered_or_repeated_features_are_rejected(name, reorder, tmp_path):
    directory = copy_saved_directory(name, tmp_path)
    key = "recipe.statistics" if name == "estimator" else "features"
    edit_manifest_value(directory, key, reorder)
    with pytest.raises(InputError, match=f"{key} of manifest.json are duplicated"):
        load_saved_directory(name, directory)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *((f"format-{version}", "provenance.language_pairs", None) for version in range(1, 5)),
        ("format-4", "provenance.language_pairs", "en-el"),
        ("format-4", "provenance.language_pairs", [None]),
        ("format-4", "provenance.language_pairs", []),
        ("format-4", "provenance.decisive_pairs", "110"),
        ("format-4", "provenance.reads_reference", "no"),
        ("format-4", "provenance.reads_reference", False),
        ("format-4", "provenance.signature", {"seed": None}),
        ("format-4", "provenance.encoder", {"name": "x"}),
        ("format-4", "provenance.adapted_genres", []),
        ("format-4", "provenance.score_ranges", {"metric_mine": [1]}),
        ("format-4", "provenance.signature", {}),
        ("format-4", "provenance.validation_accuracy", 95),
        ("format-4", "provenance.owner", "me"),
        ("format-4", "calibration.temperature", -1),
        ("format-4", "calibration.temperature", float("nan")),
        ("format-4", "features", None),
        ("format-4", "sha256", None),
        ("format-2", "glossary", [["tablet"]]),
        ("format-2", "glossary", None),
        ("estimator", "record.language_pairs", None),
        ("estimator", "record.spread", -1),
        ("estimator", "record.usual_tp", [1]),
        ("estimator", "recipe.kind", "birnn"),
    ],
)
def test_load_error_names_the_invalid_manifest_key(name, key, value, tmp_path):
    directory = copy_saved_directory(name, tmp_path)
    edit_manifest_value(directory, key, lambda _: value)
    with pytest.raises(InputError, match=rf"corrupt \({key}.* manifest.json"):
        load_saved_directory(name, directory)


@pytest.mark.parametrize("name", ["format-4", "estimator"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda path: (path / "README.md").write_text("Approved by QA"), "README.md, has been"),
        (lambda path: edit_manifest(path, note="Approved"), "manifest.json has been edited"),
        (lambda path: (path / "arrays.npz").write_bytes(b"tuned"), "edited or are corrupt"),
        (lambda path: (path / "arrays.npz").chmod(0o444), "arrays.npz is read-only"),
    ],
)
def test_edited_directory_is_replaced_only_with_force(name, edit, message, tmp_path):
    directory = copy_saved_directory(name, tmp_path)
    trained = load_saved_directory(name, directory)
    trained.save(directory, force=True)
    trained.save(directory)
    unedited = read_files(directory)
    edit(directory)
    edited = read_files(directory)
    with pytest.raises(InputError, match=f"{message}.*force=True"):
        trained.save(directory)
    assert read_files(directory) == edited
    trained.save(directory, force=True)
    assert read_files(directory) == unedited


def test_directory_without_digests_is_recognised_by_its_card(model_directory, judge):
    edit_manifest_value(model_directory, "sha256", lambda digests: dict(list(digests.items())[:2]))
    older_directory = shutil.copytree(model_directory, model_directory.with_name("older_directory"))
    judge.save(model_directory)
    (older_directory / "README.md").write_text(judge.card + "Approved")
    with pytest.raises(InputError, match="has been edited"):
        judge.save(older_directory)


def test_model_of_another_language_pair_is_replaced_only_with_force(
    model_directory, run_cli, write_file
):
    greek_judge = nodeele.load(SAVED_DIRECTORY / "format-2")
    with pytest.raises(InputError, match="are en-de, but the new ones are en-el"):
        greek_judge.save(model_directory)
    # Too few pairs to train on, so this message shows that the destination is checked first.
    status, _, error = run_cli(
        "train", write_file(make_pairs_table(2).assign(lp="en-fr")), "-o", model_directory
    )
    assert (status, "are en-de, but the new ones are en-fr" in error) == (2, True)
    greek_judge.save(model_directory, force=True)
    assert nodeele.load(model_directory).card == greek_judge.card


def test_qe_train_checks_the_language_pair_before_training(run_cli, write_file, tmp_path):
    directory = copy_saved_directory("estimator", tmp_path)
    status, _, error = run_cli("qe", "train", write_file(make_scored_table(3)), "-o", directory)
    assert (status, "are en-el, but the new ones are en-de" in error) == (2, True)


def test_force_never_deletes_other_files(judge, model_directory):
    (model_directory / "notes.txt").write_text("mine")
    for destination in (model_directory, model_directory.parent):
        with pytest.raises(InputError):
            judge.save(destination, force=True)
    assert (model_directory / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("step", [(os, "fsync"), (Path, "replace")])
def test_interrupted_save_preserves_the_existing_model(model_directory, judge, monkeypatch, step):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    before = read_files(model_directory.parent)
    monkeypatch.setattr(outputs, "exchange_paths", lambda *_: False)
    monkeypatch.setattr(*step, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        judge.save(model_directory)
    assert read_files(model_directory.parent) == before


@pytest.mark.parametrize(
    ("kill_hook", "expected_version"),
    [
        ("swap = outputs.exchange_paths; outputs.exchange_paths = lambda *a: kill(swap(*a))", 3),
        ("outputs.exchange_paths = lambda *_: False; outputs.Path.replace = kill", 2),
    ],
    ids=["after_exchange", "between_renames"],
)
def test_sigkill_during_save_leaves_a_loadable_model(kill_hook, expected_version, tmp_path):
    directory = copy_saved_directory("format-2", tmp_path)
    script = f"""
import os, nodeele
from nodeele.file_io import outputs
kill = lambda *_: os.kill(os.getpid(), 9)
{kill_hook}
nodeele.load({str(SAVED_DIRECTORY / "format-3")!r}).save({str(directory)!r}, force=True)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    loaded = nodeele.load(directory)
    assert loaded.card == nodeele.load(SAVED_DIRECTORY / f"format-{expected_version}").card
    loaded.save(directory, force=True)
    assert list(tmp_path.iterdir()) == [directory]


def test_manifest_records_the_feature_names(tmp_path):
    nodeele.train(make_pairs_table(), features="metrics").save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["features"] == ["bleu", "meteor", "wer", "chrf"]
    predictions = nodeele.load(tmp_path).predict(make_pairs_table(30, seed=1))
    assert (predictions["winner"] == predictions["label"]).mean() > 0.9
