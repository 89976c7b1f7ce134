"""Tests that need a subprocess: imported modules, stderr and the hash seed."""

import os
import subprocess
import sys
import warnings
from importlib.metadata import version

import pandas as pd
import pytest

from support import JUDGED_PATH, UNJUDGED_PATH, make_pairs_table, make_word_order_table


def run_python(*arguments, **environment):
    framework_prefixes = ("TF_", "KERAS_", "ORT_")
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(framework_prefixes)
    }
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | environment,
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stderr
    return process


def list_imported_modules(code):
    return set(run_python("-c", f"import sys; {code}; print(*sys.modules)").stdout.split())


def test_demo_runs_all_commands_without_library_logs(tmp_path):
    process = run_python("-m", "nodeele", "demo", "-o", tmp_path)
    assert "model-written and model-labelled" in process.stdout
    assert "Accuracy by genre" in process.stdout
    last_command = process.stdout.split("$ nodeele ")[-1]
    assert last_command.startswith("compare ")
    assert "engine-1.txt vs engine-2.txt" in last_command
    assert " ".join(process.stderr.split()) == (
        f"{tmp_path / 'judged.tsv'}: labels read as a, b or tie. "
        "SMOTE was on, for the side that wins less often. Training starts from the built-in judge."
    )
    assert (tmp_path / "judged.tsv").read_bytes() == JUDGED_PATH.read_bytes()
    predictions = pd.read_csv(tmp_path / "predictions.tsv", sep="\t")
    assert predictions["source"].equals(pd.read_csv(UNJUDGED_PATH, sep="\t")["source"])
    assert set(predictions["genre"]) == {"medical", "legal", "literary", "marketing"}


def test_cv_result_is_independent_of_hash_seed_and_core_count(write_file, tmp_path):
    # The labels depend on word order, so the LSTM is trained.
    table = make_word_order_table(120)
    table = table.drop(table.index[table["label"] == "b"][::2])
    command = [
        "-m",
        "nodeele",
        "cv",
        write_file(table),
        "--folds",
        "2",
        "--json",
        "-",
        "--predictions",
    ]
    first = run_python(*command, tmp_path / "1.tsv", PYTHONHASHSEED="1")
    second = run_python(*command, tmp_path / "2.tsv", PYTHONHASHSEED="2", LOKY_MAX_CPU_COUNT="1")
    assert (first.stdout, first.stderr) == (second.stdout, "")
    assert (tmp_path / "1.tsv").read_bytes() == (tmp_path / "2.tsv").read_bytes()


def test_unencodable_system_name_is_escaped_on_stdout(write_file):
    table = write_file(make_pairs_table(20).assign(system_a="Άτλας"))
    process = run_python(
        "-m", "nodeele", "cv", table, "--models", "logistic", PYTHONIOENCODING="ascii"
    )
    assert "F1 \\u0386" in process.stdout


def test_argument_parsing_imports_no_numeric_library():
    modules = list_imported_modules(
        "import nodeele.cli.main as m; m.build_parser().parse_args(['cv', 't'])"
    )
    assert not modules & {"tensorflow", "keras", "pandas", "numpy"}


def test_top_level_help_does_not_import_the_options():
    modules = list_imported_modules("import nodeele.cli.main as m; m.build_parser().format_help()")
    assert "nodeele.options" not in modules


def test_predict_does_not_import_tensorflow(judge, tmp_path):
    judge.save(tmp_path / "m")
    argv = [
        "predict",
        str(UNJUDGED_PATH),
        "--model",
        str(tmp_path / "m"),
        "-o",
        str(tmp_path / "p.tsv"),
    ]
    modules = list_imported_modules(f"from nodeele.cli.main import main; assert main({argv}) == 0")
    assert "onnxruntime" in modules
    assert not modules & {"tensorflow", "keras"}


def test_check_imports_no_machine_learning_library():
    argv = ["check", str(JUDGED_PATH), "--json", os.devnull]
    modules = list_imported_modules(f"from nodeele.cli.main import main; assert main({argv}) == 0")
    assert not modules & {"tensorflow", "sklearn", "scipy", "nltk", "onnxruntime", "requests"}


def test_compare_does_not_import_tensorflow():
    argv = ["compare", str(JUDGED_PATH), "--json", os.devnull]
    modules = list_imported_modules(f"from nodeele.cli.main import main; assert main({argv}) == 0")
    assert not modules & {"tensorflow", "keras"}


def test_only_the_console_script_skips_optional_nltk_imports():
    argv = ["nodeele", "compare", str(JUDGED_PATH), "--json", os.devnull]
    script = f"import nodeele.cli.main as m; sys.argv = {argv}; assert m.{{}}() == 0"
    assert not list_imported_modules(script.format("run_program")) & {"sklearn", "scipy.stats"}
    assert list_imported_modules(script.format("run_program") + "; import sklearn.svm") >= {
        "nltk",
        "sklearn",
    }
    assert list_imported_modules(script.format("main")) >= {"nltk", "scipy.stats"}


def test_cv_on_small_corpus_skips_deep_layers_and_tensorflow():
    argv = ["cv", str(JUDGED_PATH), "--models", "nodeele,logistic", "--json", os.devnull]
    modules = list_imported_modules(f"from nodeele.cli.main import main; assert main({argv}) == 0")
    assert not modules & {"tensorflow", "keras"}


def test_predict_disables_onnxruntime_telemetry(judge, tmp_path):
    # onnxruntime's telemetry stores a device id and a queue in the home directory.
    judge.save(tmp_path / "m")
    (home := tmp_path / "home").mkdir()
    argv = ["predict", UNJUDGED_PATH, "--model", tmp_path / "m", "-o", "-"]
    run_python("-m", "nodeele", *argv, HOME=str(home), XDG_CACHE_HOME=str(home))
    assert list(home.iterdir()) == []


def test_tensorflow_import_error_prints_one_message_and_compare_still_runs(write_file, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('no _tf_api_names')")
    table, environment = (
        write_file(make_pairs_table(20)),
        os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    for arguments in ["train", table, "-o", tmp_path / "model"], ["cv", table, "--folds", "2"]:
        command = [sys.executable, "-m", "nodeele", *arguments]
        process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
        (message,) = process.stderr.splitlines()
        assert process.returncode == 2
        assert "AttributeError: no _tf_api_names" in message
        assert f"tensorflow {version('tensorflow')}" in message
        assert f"numpy {version('numpy')}" in message
        assert "uv sync" in message
    assert "north vs south" in run_python("-m", "nodeele", "compare", table, **environment).stdout


@pytest.mark.parametrize("environment", [{}, {"KERAS_BACKEND": "torch"}])
def test_importing_keras_restores_the_callers_backend_variable(environment):
    code = "import os, nodeele.models.network.backend; print(os.environ.get('KERAS_BACKEND'))"
    assert run_python("-c", code, **environment).stdout.strip() == str(
        environment.get("KERAS_BACKEND")
    )


def test_deprecation_warning_in_the_package_fails_the_test():
    with pytest.raises(DeprecationWarning):
        warnings.warn_explicit("old", DeprecationWarning, "files.py", 1, module="nodeele.file_io")
