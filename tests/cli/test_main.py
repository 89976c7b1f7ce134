"""Exit statuses of failures, and escaping of control characters in messages."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import nodeele
from support import JUDGED_PATH, make_pairs_table

ESCAPE_SEQUENCE = "\x1b[2J\x9b31m\x07"


@pytest.mark.parametrize(
    ("error", "expected_status", "expected_message"),
    [
        (MemoryError(), 2, "Out of memory"),
        (KeyError("lp"), 70, "KeyError: 'lp'"),
        (SystemExit("library exit"), 70, "library exit"),
        (SystemExit(1), 70, "Internal error"),
    ],
)
def test_failure_never_exits_with_1(run_cli, monkeypatch, error, expected_status, expected_message):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(nodeele, "compare", raise_error)
    status, _, stderr = run_cli("compare", JUDGED_PATH, "--fail-if-worse")
    assert (status, expected_message in stderr) == (expected_status, True)


@pytest.mark.parametrize(
    ("body", "expected"), [("ctypes.CDLL(None).exit(1)", 70), ("1", 1), ("0", 0)]
)
def test_native_exit_status_differs_from_fail_if_worse_status(body, expected):
    script = f"import ctypes, nodeele.cli.main as m; m.main = lambda: {body}; m.run_program()"
    assert subprocess.run([sys.executable, "-c", script, "--fail-if-worse"]).returncode == expected


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize(
    ("arguments", "full_streams"),
    [
        (["check", JUDGED_PATH], ["stdout"]),
        (["check", JUDGED_PATH], ["stdout", "stderr"]),
        (["--version"], ["stdout"]),
    ],
)
def test_full_stdout_exits_with_2(arguments, full_streams):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full_device:
        streams = {"stderr": subprocess.PIPE} | dict.fromkeys(full_streams, full_device)
        command = [sys.executable, "-m", "nodeele", *arguments]
        process = subprocess.run(command, text=True, env=environment, **streams)
    assert process.returncode == 2
    if "stderr" not in full_streams:
        assert process.stderr.endswith(": Cannot write to stdout: No space left on device.\n")


def test_workbook_write_error_names_the_file(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    command = [
        sys.executable,
        "-B",
        "-m",
        "nodeele",
        "sheet",
        JUDGED_PATH,
        "-o",
        tmp_path / "s.xlsx",
    ]
    process = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert process.stderr == f"nodeele sheet: Cannot write {tmp_path / 's.xlsx'}: File too large.\n"
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])


def test_closed_pipe_exits_with_141_and_keeps_the_files(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [
        "-m",
        "nodeele",
        "compare",
        JUDGED_PATH,
        "--json",
        "-",
        "--flags",
        tmp_path / "f.tsv",
    ]
    process = subprocess.run([sys.executable, *command], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (process.returncode, process.stderr, (tmp_path / "f.tsv").exists()) == (141, b"", True)


def test_control_characters_in_names_are_escaped(run_cli, write_file, capsys, tmp_path):
    table = make_pairs_table(8).assign(system_a=f"north{ESCAPE_SEQUENCE}", genre=ESCAPE_SEQUENCE)
    path = write_file(table, f"{ESCAPE_SEQUENCE}.tsv")
    texts = [
        "".join(run_cli(*arguments)[1:])
        for arguments in (
            ["check", path, "--genre", "poetry"],
            ["check", write_file(table.rename(columns={"reference": ESCAPE_SEQUENCE}))],
            ["sheet", path, "-o", tmp_path / f"sheet{ESCAPE_SEQUENCE}.tsv"],
        )
    ]
    with pytest.raises(SystemExit):
        run_cli("datasets", "list", path)
    texts.append(capsys.readouterr().err)
    with pytest.raises(nodeele.InputError) as raised:
        nodeele.read_corpus(f"absent{ESCAPE_SEQUENCE}.tsv")
    for text in (*texts, str(raised.value)):
        assert r"\x1b[2" in text
        assert not set(text) & set("\x1b\x9b\x07")


def test_table_is_escaped_on_a_terminal_and_exact_in_a_pipe(run_cli, write_file, monkeypatch):
    arguments = "features", write_file(make_pairs_table(2).assign(genre=ESCAPE_SEQUENCE)), "-o", "-"
    assert "\x1b[2J" in run_cli(*arguments)[1]
    monkeypatch.setattr(sys.stdout.buffer, "isatty", lambda: True)
    assert r"\x1b[2J" in run_cli(*arguments)[1]
