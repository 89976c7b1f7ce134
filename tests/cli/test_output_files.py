"""Overwrite protection and atomic writing of output files."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib as mpl
import openpyxl
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.cli.main import build_parser
from nodeele.file_io import outputs
from nodeele.file_io.outputs import begin_output_transaction
from nodeele.file_io.staging import create_staging_directory, reserve_output
from support import JUDGED_PATH, UNJUDGED_PATH

COMPARE = "compare judged.tsv --genre legal"
TABLE_COMMANDS = [
    f"{COMPARE} --segments out.xlsx",
    f"{COMPARE} --segments out.csv",
    f"{COMPARE} --flags out.tsv",
    "predict unjudged.tsv -o out.tsv",
    "predict unjudged.tsv -o out.jsonl",
    "features unjudged.tsv --features metrics -o out.tsv.gz",
    "sheet judged.tsv -n 5 -o out.xlsx",
    "sheet judged.tsv -n 5 -o out.tsv",
    "qe score scored.tsv -o out.tsv",
]
REPORT_COMMANDS = [
    "check judged.tsv --json out.json",
    f"{COMPARE} --latex out.tex",
    "qe evaluate scored.tsv --html out.html",
    *(f"qe evaluate scored.tsv --plot out.{suffix}" for suffix in ("svg", "png", "pdf")),
]


@pytest.fixture(autouse=True)
def _enter_working_directory(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NODEELE_CACHE", str(tmp_path_factory.mktemp("cache")))
    for path in (JUDGED_PATH, UNJUDGED_PATH):
        shutil.copyfile(path, path.name)
    table = pd.read_csv(JUDGED_PATH, sep="\t")[["lp", "source", "translation_a"]][:12]
    table.rename(columns={"translation_a": "translation"}).assign(
        human_score=range(12), metric_custom=[1, 3, 2] * 4, logprobs="-0.5 -1.5"
    ).to_csv("scored.tsv", sep="\t", index=False)


@pytest.fixture(scope="module")
def comparison():
    return nodeele.compare(JUDGED_PATH, genre="legal")


def snapshot_files():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def remove_records(path):
    """Remove the cache's and the file system's records of `path`, as a fresh checkout does."""
    shutil.rmtree(os.environ["NODEELE_CACHE"])
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content)


def fill_label(path):
    workbook = openpyxl.load_workbook(path)
    worksheet = workbook.worksheets[0]
    header = [cell.value for cell in worksheet[1]]
    column = header.index("label") + 1 if "label" in header else len(header) + 1
    worksheet.cell(1, column, "label")
    worksheet.cell(2, column, "tie")
    workbook.save(path)


def assert_command_rejected(run_cli, command, message="--force"):
    snapshot = snapshot_files()
    status, stdout, stderr = run_cli(*command.split())
    assert (status, stdout, message in stderr) == (2, "", True), stderr
    assert snapshot_files() == snapshot


@pytest.mark.parametrize("command", TABLE_COMMANDS + REPORT_COMMANDS)
def test_only_an_empty_file_or_unedited_output_is_replaced_without_force(run_cli, command):
    path = Path(command.split()[-1])
    path.write_text("source\treference\ttranslation_a\ttranslation_b\tlabel\ns\tr\tx\ty\ta\n")
    assert_command_rejected(run_cli, command)
    assert run_cli(*command.split(), "--force")[0] == 0
    assert run_cli(*command.split())[0] == 0
    remove_records(path)
    assert run_cli(*command.split())[0] == 0
    if path.suffix == ".xlsx":
        fill_label(path)
    else:
        path.write_bytes(path.read_bytes() + b"checked\n")
    assert_command_rejected(run_cli, command)
    path.write_bytes(b"")
    assert run_cli(*command.split())[0] == 0
    assert sorted(snapshot_files()) == sorted(
        ["judged.tsv", "unjudged.tsv", "scored.tsv", path.name]
    )


@pytest.mark.parametrize(
    "command",
    [
        "check --json anna.xlsx judged.tsv",
        "check judged.tsv --disagreements anna.xlsx",
        "compare judged.tsv --segments anna.xlsx",
        "predict unjudged.tsv -o anna.xlsx",
        "cv judged.tsv --predictions anna.xlsx",
        "datasets get ted-mqm -o anna.xlsx",
        "features unjudged.tsv -o judged.tsv",
        "check judged.tsv --json model/manifest.json",
        "compare judged.tsv --html model/README.md",
    ],
)
def test_sheet_corpus_and_model_are_protected_before_computation(run_cli, command, monkeypatch):
    nodeele.sheet(JUDGED_PATH, path="anna.xlsx", size=5)
    fill_label("anna.xlsx")
    nodeele.load().save("model")
    for name in ("check", "compare", "cross_validate", "get_dataset", "feature_table"):
        monkeypatch.setattr(nodeele, name, None)
    assert_command_rejected(run_cli, command)


@pytest.mark.parametrize(
    "command", ["demo", "train t -o m", "qe train t -o m", "datasets get n -o t", "cv t"]
)
def test_parser_accepts_force(command):
    assert build_parser().parse_args([*command.split(), "--force"]).force


def test_copy_with_converted_line_endings_is_replaced_by_a_run_on_other_input(run_cli):
    assert run_cli("predict", "unjudged.tsv", "-o", "first.tsv")[0] == 0
    Path("copy.tsv").write_bytes(Path("first.tsv").read_bytes().replace(b"\n", b"\r\n"))
    assert run_cli("predict", "judged.tsv", "-o", "copy.tsv")[0] == 0
    assert len(pd.read_csv("copy.tsv", sep="\t")) == 120


def test_rerun_works_with_an_unusable_cache(run_cli, monkeypatch):
    monkeypatch.setenv("NODEELE_CACHE", "judged.tsv")
    for _ in range(2):
        assert run_cli("predict", "unjudged.tsv", "-o", "out.tsv")[0] == 0


@pytest.mark.parametrize(
    ("column", "value", "expected_status"),
    [
        ("p_nodeele", 0.125, 0),
        ("translation_a", "Edited", 2),
        ("winner", "?", 2),
        ("label", "a", 2),
    ],
)
@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_unrecorded_table_may_differ_only_in_computed_numbers(
    run_cli, column, value, expected_status
):
    table = nodeele.load().predict(UNJUDGED_PATH)
    table.loc[table.index[0], column] = value
    table.to_csv("out.tsv", sep="\t", index=False)
    snapshot = Path("out.tsv").read_bytes()
    assert run_cli("predict", "unjudged.tsv", "-o", "out.tsv")[0] == expected_status
    assert (Path("out.tsv").read_bytes() == snapshot) == bool(expected_status)


def test_output_of_another_kind_is_not_replaced(run_cli):
    assert run_cli("qe", "score", "scored.tsv", "-o", "corpus.tsv")[0] == 0
    assert_command_rejected(run_cli, "features unjudged.tsv -o corpus.tsv")
    assert_command_rejected(run_cli, "check judged.tsv --json corpus.tsv")


def test_report_without_checksum_is_recognised_only_from_an_older_release(comparison):
    lines = comparison.to_html().splitlines(keepends=True)
    page = "".join(line for line in lines if "nodeele sha256:" not in line)
    Path("out.html").write_text(page)
    with pytest.raises(InputError, match="not overwritten"):
        comparison.to_html("out.html")
    Path("out.html").write_text(page.replace(f"version:{nodeele.__version__}", "version:0.5.0"))
    assert comparison.to_html("out.html") == Path("out.html").read_text()


@pytest.mark.parametrize("method", ["to_json", "to_html", "to_latex"])
def test_report_methods_replace_an_edited_file_only_with_force(comparison, method):
    write_report = getattr(comparison, method)
    edited = write_report("out").replace("engine", "Engine").replace("0", "1")
    Path("out").write_text(edited)
    with pytest.raises(InputError, match="not overwritten"):
        write_report("out")
    assert Path("out").read_text() == edited
    assert write_report("out", force=True) == Path("out").read_text()


def test_protected_input_is_rejected_in_python_even_with_force():
    result = nodeele.check("judged.tsv")._protect_inputs({"a": ["a segment", "judged.tsv"]}, None)
    with pytest.raises(InputError, match="also an input"):
        result.to_json("judged.tsv", force=True)
    assert Path("judged.tsv").read_bytes() == JUDGED_PATH.read_bytes()


def test_edited_figure_blocks_writing_of_all_figures(comparison, run_cli):
    *others, last = comparison.save_figures("figures")
    last.write_text(last.read_text().replace("#0072b2", "#ff0000"))
    others[0].unlink()
    snapshot = snapshot_files()
    with pytest.raises(InputError, match=last.name):
        comparison.save_figures("figures")
    assert snapshot_files() == snapshot
    assert_command_rejected(run_cli, f"{COMPARE} --figures figures")
    assert all(path.exists() for path in comparison.save_figures("figures", force=True))


def test_read_only_output_needs_force(run_cli):
    command = "check judged.tsv --json out.json"
    assert run_cli(*command.split())[0] == 0
    Path("out.json").chmod(0o444)
    assert_command_rejected(run_cli, command, "out.json is read-only")
    assert run_cli(*command.split(), "--force")[0] == 0


def test_input_is_rejected_under_any_name_even_with_force(run_cli):
    Path("symbolic").symlink_to("judged.tsv")
    Path("hard").hardlink_to("judged.tsv")
    for name in ("judged.tsv", "symbolic", "hard"):
        assert_command_rejected(run_cli, f"check judged.tsv --json {name} --force", "also an input")
    assert_command_rejected(run_cli, "check . --json judged.tsv --force", "input directory")


@pytest.mark.parametrize("command", ["check absent.tsv --json", "train absent.tsv -o"])
@pytest.mark.parametrize("name", ["n" * 300, "new/" + "é" * 150, "loop", "loop/out"], ids=len)
def test_overlong_name_and_symlink_loop_are_rejected_before_reading(run_cli, command, name):
    Path("loop").symlink_to("loop")
    assert_command_rejected(run_cli, f"{command} {name}", f"Cannot write {name}: ")


def test_file_edited_during_the_run_is_not_replaced(comparison):
    with pytest.raises(InputError, match="not overwritten"), begin_output_transaction():
        comparison.to_json("out.json")
        Path("out.json").write_text("user content")
    assert Path("out.json").read_text() == "user content"


@pytest.mark.parametrize("failing_step", ["write", "rename", "rename_without_exchange"])
def test_failure_of_the_last_output_rolls_back_all_outputs(run_cli, monkeypatch, failing_step):
    options = "--segments s.tsv --json r.json"
    assert run_cli(*f"compare judged.tsv {options}".split())[0] == 0
    module, name = (os, "fsync") if failing_step == "write" else (Path, "replace")
    original, calls = getattr(module, name), []

    def fail_on_last_output(*arguments):
        calls.append(arguments)
        is_last = len(calls) == 4 if name == "fsync" else arguments[1].name == "r.tex"
        if is_last:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*arguments)

    monkeypatch.setattr(module, name, fail_on_last_output)
    if failing_step == "rename_without_exchange":
        monkeypatch.setattr(outputs, "exchange_paths", lambda *_: False)
    command = f"{COMPARE} {options} --flags f.tsv --latex r.tex"
    assert_command_rejected(run_cli, command, "Cannot write r.tex: No space left on device.")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_full_device_is_named_and_no_file_is_written(run_cli):
    command = f"{COMPARE} --segments new/s.tsv --json /dev/full"
    assert_command_rejected(run_cli, command, "Cannot write /dev/full: No space left")


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/stderr"])
def test_standard_stream_as_output_is_appended_to(name):
    Path("log").write_text("earlier\n")
    command = [sys.executable, "-m", "nodeele", "check", "judged.tsv", "--json", name]
    with Path("log").open("a") as log:
        subprocess.run(command, check=True, **{Path(name).name: log})
    first_line, _, rest = Path("log").read_text().partition("\n")
    assert (first_line, json.loads(rest)) == ("earlier", nodeele.check("judged.tsv").to_dict())


def test_stale_staging_directory_is_removed_and_active_one_is_preserved(comparison):
    script = "import os, nodeele; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    subprocess.run([sys.executable, "-c", script + "nodeele.check('judged.tsv').to_json('r')"])
    assert len(list(Path().glob(".nodeele-*"))) == 1
    Path(".nodeele-user-settings").mkdir()
    with create_staging_directory(Path.cwd()) as active_directory:
        comparison.to_json("r")
        names = {path.name for path in Path().glob(".nodeele-*")}
    assert names == {active_directory.name, ".nodeele-user-settings"}


def test_second_qe_score_run_on_one_output_is_rejected_before_loading_the_model(run_cli):
    with reserve_output("out.tsv"):
        command = "qe score scored.tsv --mt-model ./absent -o out.tsv"
        assert_command_rejected(run_cli, command, "Another process holds the lock on out.tsv")
    assert not list(Path().glob(".nodeele-*"))


def test_filled_tsv_sheet_with_formula_text_matches_its_outputs():
    table = pd.read_csv(JUDGED_PATH, sep="\t").drop(columns="label")
    table.loc[:9, "translation_a"] = "=SUM(1) " + table["translation_a"][:10]
    sampled_rows = nodeele.sheet(table, path="sheet.tsv", size=len(table) - 10)
    cells = pd.read_csv("sheet.tsv", sep="\t", dtype=str)
    assert set(cells["translation_a"].str.extract("(.*)=SUM")[0].dropna()) == {"'"}
    cells.assign(label="tie", comment="- fine").to_csv("sheet.tsv", sep="\t", index=False)
    (result,) = nodeele.compare(table, judged="sheet.tsv").to_dict()["comparisons"]
    assert result["human"]["judgments"] == len(sampled_rows)


def test_pages_from_eight_threads_are_equal_and_rcparams_are_restored():
    result = nodeele.qe_evaluate("scored.tsv")
    with mpl.rc_context({"font.size": 31}), ThreadPoolExecutor(8) as pool:
        snapshot = mpl.rcParams.copy()
        pages = set(pool.map(lambda _: result.to_html(), range(8)))
        assert mpl.rcParams.copy() == snapshot
    assert pages == {result.to_html()}
