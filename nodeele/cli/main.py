"""The entry point: selects and runs a command, and maps exceptions to messages and statuses."""

import gc
import io
import os
import sys
import traceback
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pkgutil import resolve_name
from typing import Any, NoReturn, TextIO

import nodeele
from nodeele import errors, process
from nodeele.errors import InputError, InputWarning, Parameter, escape_control_characters

# Status 1 is reserved for --fail-if-worse.
BAD_INPUT, INTERNAL_ERROR, INTERRUPTED, PIPE_CLOSED = 2, 70, 130, 141

# A group of commands precedes its members.
_SUMMARY_BY_COMMAND = {
    "demo": "run the main commands on a small English-Greek sample",
    "compare": "say which of two or more systems is the better",
    "sheet": "draw a blind random sample for a linguist to judge",
    "check": "count a corpus's pairs and agreement, and validate it",
    "features": "write each pair's features as a table",
    "cv": "measure how well a trained judge and the baselines agree with humans",
    "train": "train a judge and save it as a directory",
    "predict": "say which translation of each pair is the better",
    "qe": "score translations with no reference",
    "qe score": "add quality scores from log-probabilities, a model or an estimator",
    "qe evaluate": "correlate scores with human ratings",
    "qe train": "train an estimator of human ratings and save it",
    "datasets": "list and download public human judgments",
    "datasets list": "show the data sets, with their licences",
    "datasets get": "download a data set into the cache, and write it as a table",
}


class _Parser(ArgumentParser):
    """A parser that adds a command's arguments only if that command is selected.

    `nodeele --help` therefore neither imports nor registers the options of any command.
    """

    pending_command: str | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.pending_command:
            from nodeele.cli.arguments import add_arguments

            add_arguments(self, self.pending_command)
            self.pending_command = None
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        # The message quotes arguments, and a glob can expand to any file name.
        super().error(escape_control_characters(message))


def build_parser() -> ArgumentParser:
    """Return the parser of all commands. Its namespace's `handler` names the function to run."""
    parser = _Parser(
        "nodeele",
        description="Learn from human judgments which of two machine translations is better.",
        epilog="Start with `nodeele demo`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"nodeele {nodeele.__version__}")
    subparsers = {"": parser.add_subparsers(dest="command", metavar="COMMAND", required=True)}
    for command, summary in _SUMMARY_BY_COMMAND.items():
        group, _, name = command.rpartition(" ")
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers[group].add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        if command in ("qe", "datasets"):
            subparsers[command] = subparser.add_subparsers(metavar="ACTION", required=True)
        else:
            subparser.pending_command = command
            # `commands` imports pandas, which `datasets list` does not need.
            module = "output" if command == "datasets list" else "commands"
            subparser.set_defaults(handler=f"nodeele.cli.{module}:run_{command.replace(' ', '_')}")
    return parser


def run_program() -> int:
    """Run `main` with the process-wide settings of the console script, and return its status."""
    process.configure_owned_process()
    if is_ci_check := "--fail-if-worse" in sys.argv:
        process.override_native_exit_status(INTERNAL_ERROR)
    # Python leaves a stream as None if its descriptor is closed.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    try:
        try:
            status = main()
        except SystemExit as parser_exit:
            status = _flush_stdout("nodeele", int(parser_exit.code or 0))
        if is_ci_check or status == INTERRUPTED:
            process.exit_without_joining_threads(status)
        return status
    finally:
        # Otherwise the garbage collector traverses all of TensorFlow's objects at exit.
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Parse `argv` and run the selected command.

    Args:
        argv: The command and its arguments, or None for those of the process.

    Returns:
        The exit status.

    Raises:
        SystemExit: After `--help`, `--version` or a usage error.
    """
    arguments, prefix = None, "nodeele"
    with errors.PARAMETER_FORMATTER.set(_format_flag):
        try:
            arguments = build_parser().parse_args(argv)
            prefix = f"nodeele {arguments.command}"
            status = _run_command(arguments)
        except BaseException as error:
            if arguments is None and isinstance(error, SystemExit):
                raise
            status = _report_failure(prefix, error)
        return _flush_stdout(prefix, status)


def _format_flag(parameter: Parameter) -> str:
    from nodeele.cli.arguments import get_flag

    name, value = parameter
    values = [] if value is None or value is True else value if isinstance(value, list) else [value]
    return " ".join([get_flag(name), *map(str, values)])


def _run_command(arguments: Namespace) -> int:
    from nodeele.cli.output import print_to_stderr
    from nodeele.options import WorkerOptions

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not abort the report.
        sys.stdout.reconfigure(errors="backslashreplace")
    worker_keywords = vars(WorkerOptions.from_attributes(arguments))
    workers = nodeele.workers(**worker_keywords) if "jobs" in arguments else nullcontext()
    with warnings.catch_warnings(), workers:
        warnings.simplefilter("always", InputWarning)
        warnings.showwarning = lambda message, *_, **__: print_to_stderr(str(message))
        return resolve_name(arguments.handler)(arguments) or 0


def _report_failure(prefix: str, error: BaseException) -> int:
    """Print a message about `error`, and return the exit status for it."""
    # The frames may hold what exhausted the memory.
    traceback.clear_frames(error.__traceback__)
    match error:
        case BrokenPipeError():
            status, message = PIPE_CLOSED, ""
        case KeyboardInterrupt():
            status, message = INTERRUPTED, "Interrupted.\n"
        case OSError(strerror=str(reason), filename=None):
            status, message = BAD_INPUT, f"{prefix}: {reason}\n"
        case InputError() | OSError():
            status, message = BAD_INPUT, f"{prefix}: {error}\n"
        case MemoryError():
            status = BAD_INPUT
            message = f"{prefix}: Out of memory. Split the input, or pass a lower --jobs.\n"
        case _:
            status = INTERNAL_ERROR
            message = "".join(traceback.format_exception(error))
            message += f"{prefix}: Internal error. Please report it with the traceback above.\n"
    try:
        print(escape_control_characters(message), end="", file=sys.stderr, flush=True)
    except OSError:
        _discard_output(sys.stderr)
    return status


def _flush_stdout(prefix: str, status: int) -> int:
    """Flush stdout. Return `status`, or the exit status of a flush error if `status` is success."""
    try:
        sys.stdout.flush()
    except OSError as error:
        _discard_output(sys.stdout)
        if status < BAD_INPUT:
            message = f"Cannot write to stdout: {error.strerror}."
            return _report_failure(prefix, OSError(error.errno, message))
    return status


def _discard_output(stream: TextIO) -> None:
    """Redirect `stream` to the null device, so that Python's flush at exit cannot fail."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
