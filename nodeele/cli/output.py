"""Destination checks, report files and terminal output.

Results go to stdout, and messages and progress to stderr.
"""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeele import file_io
from nodeele.errors import InputError, escape_control_characters
from nodeele.file_io import STDOUT, is_stdout
from nodeele.file_io.outputs import begin_output_transaction
from nodeele.file_io.ownership import check_replaceable, is_recorded
from nodeele.progress import Progress, ignore_progress
from nodeele.report.files import REPORT

if TYPE_CHECKING:
    from nodeele.api.results import Result

# Takes a path and `force`, and raises `InputError` if the path must not be written.
type DestinationCheck = Callable[[str, bool], None]


def check_report_destination(path: str, force: bool) -> None:
    check_replaceable(path, REPORT, force)


def check_destinations(arguments: Namespace, *inputs: str, **checks: DestinationCheck) -> None:
    """Raise `InputError` if an output path in `arguments` is unwritable or write-protected.

    Args:
        arguments: The parsed command line. Its report options are always checked.
        *inputs: The paths that the command reads, in addition to those of `list_text_paths`.
        **checks: The check for each other output option, by its name.
    """
    input_paths = list(filter(None, [*list_text_paths(arguments), *inputs]))
    checks |= dict.fromkeys(("json", "html", "latex"), check_report_destination)
    paths = _get_output_paths(arguments, checks)
    file_io.check_outputs(paths.values(), input_paths)
    input_directories = {Path(path).resolve() for path in input_paths if Path(path).is_dir()}
    for name, path in paths.items():
        if input_directories.isdisjoint(Path(path).resolve().parents):
            checks[name](path, arguments.force)
            continue
        try:
            checks[name](path, False)
        except InputError as error:
            raise InputError(
                f"Output path {path} exists in an input directory. Pass a different path."
            ) from error
    if directory := vars(arguments).get("figures"):
        _check_figure_directory(directory, paths.values(), arguments.force)


def list_text_paths(arguments: Namespace) -> list[str]:
    """Return the paths of the tables, line files, sheets and glossary in `arguments`."""
    names = "sources", "docs", "tables", "references", "outputs", "judged", "dev", "glossary"
    values = filter(None, map(vars(arguments).get, names))
    return [path for value in values for path in ([value] if isinstance(value, str) else value)]


def _get_output_paths(arguments: Namespace, names: Iterable[str]) -> dict[str, str]:
    return {name: path for name in names if (path := vars(arguments).get(name))}


def _check_figure_directory(directory: str, other_outputs: Iterable[str], force: bool) -> None:
    other_targets = {Path(path).resolve() for path in other_outputs}
    if directory == STDOUT or Path(directory).resolve() in other_targets:
        raise InputError(
            f"--figures must be a directory path distinct from stdout and from the other output "
            f"paths, not {directory}."
        )
    file_io.check_parent_directory(Path(directory) / "figure.svg")
    # The figures' names depend on the result, so only an earlier run's can be checked now.
    for path in filter(is_recorded, Path(directory).glob("*.svg")):
        check_replaceable(path, REPORT, force)


def write_results(
    result: Result, arguments: Namespace, notes: Sequence[str] = (), **writers: Callable[..., Any]
) -> None:
    """Write the output files in `arguments` atomically, and print `result`.

    Args:
        result: The report to write and print.
        arguments: The parsed command line.
        notes: Printed to stderr in place of the report if a file is written to stdout.
        **writers: The function of a path and `force` for each other output option, by its name.
    """
    writers |= {"json": result.to_json, "html": result.to_html, "latex": result.to_latex}
    writers["figures"] = result.save_figures
    paths = _get_output_paths(arguments, writers)
    with begin_output_transaction():
        for name, path in paths.items():
            writers[name](path, force=arguments.force)
    if any(map(is_stdout, paths.values())):
        print_to_stderr(*result.input_warnings, *notes)
    else:
        print_result(str(result))


def wrap_text(text: str, indent: str = "") -> str:
    """Return `text` with control characters escaped, wrapped at 80 columns including `indent`."""
    text = escape_control_characters(text)
    lines = textwrap.wrap(text, 80 - len(indent), break_long_words=False, break_on_hyphens=False)
    return "\n".join(indent + line for line in lines)


def print_to_stderr(*messages: str) -> None:
    for message in messages:
        print(wrap_text(message), file=sys.stderr)


def print_result(text: str) -> None:
    with file_io.annotate_write_errors(STDOUT):
        print(text, flush=True)


def print_summary(summary: str, output_path: str | None = None) -> None:
    """Print `summary` to stdout, unless `output_path` is stdout."""
    if output_path is None or not is_stdout(output_path):
        print_result(wrap_text(summary))


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws a progress bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich import progress
    from rich.console import Console

    description = progress.TextColumn("{task.description}", markup=False)
    columns = description, progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda stage, completed, total: bar.update(
            task, description=escape_control_characters(stage), completed=completed, total=total
        )


def run_datasets_list(arguments: Namespace) -> None:
    """Print the name, language pairs, licence and citation of each public data set."""
    from nodeele.corpus.datasets import DATASETS

    for dataset in DATASETS.values():
        lines = [f"{dataset.description}.", f"Language pairs: {', '.join(dataset.language_pairs)}"]
        paragraphs = [wrap_text(line, "  ") for line in lines + dataset.credit]
        print(dataset.name, *paragraphs, "", sep="\n")
    print("Get one as in: nodeele datasets get ted-mqm.en-de -o ted.tsv")
