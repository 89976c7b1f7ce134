"""The command handlers, which validate output paths, call the public API and write the results."""

import shlex
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd

import nodeele
from nodeele import options
from nodeele.annotation.sheet import check_sheet_destination
from nodeele.cli import output
from nodeele.cli.main import build_parser
from nodeele.cli.output import check_destinations, print_summary, print_to_stderr, show_progress
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.formats import read_tables, writer
from nodeele.corpus.formats.writer import check_table_destination, write_table
from nodeele.corpus.glossary import read_glossary
from nodeele.corpus.reader import load_corpus
from nodeele.errors import InputError, escape_control_characters
from nodeele.file_io import check_outputs, is_stdout, is_stream
from nodeele.file_io.outputs import begin_output_transaction, write_bytes
from nodeele.file_io.ownership import OutputKind
from nodeele.file_io.staging import reserve_output

WORSE_SYSTEM_STATUS = 1
SAMPLE_DIRECTORY = Path(__file__).parents[1] / "corpus" / "sample"
_COLUMN_BY_FILENAME = {
    "source.txt": "source",
    "reference.txt": "reference",
    "engine-1.txt": "translation_a",
    "engine-2.txt": "translation_b",
}
_RESULT_NAMES = ("report.html", "model", "predictions.tsv", "sheet.xlsx", "comparison.html")
_LINE_FILE_ARGUMENTS = "-s source.txt -r reference.txt -t engine-1.txt engine-2.txt -l en-el"
_DEMO_COMMANDS = (
    "check judged.tsv",
    "cv judged.tsv --html report.html",
    "train judged.tsv -o model",
    "predict unjudged.tsv --model model -o predictions.tsv",
    f"sheet {_LINE_FILE_ARGUMENTS} -n 30 -o sheet.xlsx",
    f"compare {_LINE_FILE_ARGUMENTS} --docs documents.txt --html comparison.html",
)


def _get_keywords(arguments: Namespace, options_class: type[options.Options]) -> dict[str, Any]:
    """Return the validated values in `arguments` of the fields of `options_class`."""
    return dict(vars(options_class.from_attributes(arguments)))


def _read_corpus(arguments: Namespace, allows_empty_texts: bool = False) -> Corpus:
    settings = ReaderSettings.from_attributes(arguments, allows_empty_texts=allows_empty_texts)
    return load_corpus(arguments.tables, settings).narrowed(arguments.systems, arguments.genre)


def _read_feature_inputs(
    arguments: Namespace, options_class: type[options.FeatureOptions]
) -> tuple[Corpus, dict[str, Any]]:
    """Return the corpus filtered by `arguments`, and the remaining keywords of `options_class`."""
    keywords = _get_keywords(arguments, options_class)
    keywords = {name: keywords[name] for name in keywords.keys() - {"systems", "genre"}}
    corpus = _read_corpus(arguments)
    if arguments.glossary is not None:
        # These functions have no keyword `encoding`.
        keywords["glossary"] = read_glossary(
            arguments.glossary, corpus.language_pairs, arguments.encoding
        )
    return corpus, keywords


def run_check(arguments: Namespace) -> None:
    check_destinations(arguments, disagreements=check_sheet_destination)
    result = nodeele.check(_read_corpus(arguments, allows_empty_texts=True))
    output.write_results(result, arguments, disagreements=result.disagreements)
    if arguments.disagreements:
        row_count = len(result.disagreements())
        print_to_stderr(
            f"Disagreements written to {arguments.disagreements}: {row_count:,}. Once it is filled "
            "in, add it to the corpus."
            if row_count
            else "No disagreement is open, so no sheet is written."
        )


def run_features(arguments: Namespace) -> None:
    check_destinations(arguments, arguments.features, output=check_table_destination)
    corpus, keywords = _read_feature_inputs(arguments, options.FeatureOptions)
    with show_progress() as progress:
        table = nodeele.feature_table(corpus, progress=progress, **keywords)
    write_table(table, arguments.output, arguments.force)
    print_to_stderr(*corpus.notes)
    summary = f"Wrote the features of {len(table):,} pairs to {arguments.output}."
    print_summary(summary, arguments.output)


def run_cv(arguments: Namespace) -> None:
    check_destinations(arguments, arguments.features, predictions=check_table_destination)
    corpus, keywords = _read_feature_inputs(arguments, options.CrossValidationOptions)
    keywords["with_smote_ablation"] = bool(arguments.html or arguments.latex or arguments.figures)
    with show_progress() as progress:
        report = nodeele.cross_validate(corpus, progress=progress, **keywords)
    output.write_results(report, arguments, predictions=partial(write_table, report.predictions))


def run_train(arguments: Namespace) -> None:
    from nodeele.models.storage import MODEL_FORMAT

    MODEL_FORMAT.check_destination(arguments.output, arguments.force)
    corpus, keywords = _read_feature_inputs(arguments, options.TrainingOptions)
    MODEL_FORMAT.check_destination(arguments.output, arguments.force, corpus.language_pairs)
    with show_progress() as progress:
        judge = nodeele.train(corpus, progress=progress, **keywords)
    judge.save(arguments.output, force=arguments.force)
    print_to_stderr(*judge.notes)
    pair_count = judge.decisive_pair_count
    print_summary(f"Trained on {pair_count:,} decisive pairs, and saved as {arguments.output}.")


def _load_judge(arguments: Namespace) -> nodeele.PairwiseJudge:
    """Load the judge of `--judge` or `--model`, and validate `arguments` against its options."""
    from nodeele.api.judges import select_judge
    from nodeele.models.prediction import check_judge_options

    if arguments.model is None:
        judge = select_judge(arguments.judge, arguments.encoder)
    elif arguments.judge:
        raise InputError(
            f"Pass --judge {' '.join(arguments.judge)} or --model {arguments.model}, not both."
        )
    else:
        judge = select_judge(Path(arguments.model), arguments.encoder)
    check_judge_options(judge, arguments.use_scores, arguments.no_reference)
    return judge


def run_predict(arguments: Namespace) -> None:
    from nodeele.api.judges import read_pairs
    from nodeele.models.storage import list_model_files

    model_paths = list_model_files(arguments.model)
    check_destinations(arguments, *model_paths, output=check_table_destination)
    judge = _load_judge(arguments)
    input_options = options.InputOptions.from_attributes(arguments)
    corpus = read_pairs(arguments.tables, judge, input_options)
    print_to_stderr(*corpus.reading_notes)
    with show_progress() as progress:
        table = nodeele.predict(corpus, judge=judge, progress=progress, **vars(input_options))
    write_table(table, arguments.output, arguments.force)
    a_wins, b_wins, ties = ((table["winner"] == side).sum() for side in ("a", "b", "tie"))
    print_summary(
        f"Pairs judged: {len(table):,} (A better: {a_wins:,}, B better: {b_wins:,}, "
        f"ties: {ties:,}). Wrote {arguments.output}.",
        arguments.output,
    )


def run_compare(arguments: Namespace) -> int:
    """Run `compare` with `arguments`. The exit status is nonzero only with `--fail-if-worse`."""
    from nodeele.models.storage import list_model_files

    keywords = _get_keywords(arguments, options.ComparisonOptions)
    score_files = _parse_score_files(arguments.scores or [])
    judge = _load_judge(arguments)
    texts = _get_texts(arguments, judge.needs_reference)
    input_paths = chain(list_model_files(arguments.model), *score_files.values())
    checks = dict.fromkeys(("segments", "flags"), check_table_destination)
    check_destinations(arguments, *input_paths, **checks)
    keywords |= {"judge": judge, "encoder": None, "scores": score_files or None}
    with show_progress() as progress:
        result = nodeele.compare(*texts, progress=progress, **keywords)
    names = [name for name in checks if getattr(arguments, name)]
    writers = {name: partial(write_table, getattr(result, name)) for name in names}
    output.write_results(result, arguments, result.notes, **writers)
    if not arguments.fail_if_worse:
        return 0
    worse_systems = ", ".join(result.worse_than_first) or "none"
    print_to_stderr(
        f"Significantly worse than the first system, {result.systems[0]}: {worse_systems}.",
        *result.regressions,
    )
    return WORSE_SYSTEM_STATUS if result.worse_than_first else 0


def run_sheet(arguments: Namespace) -> None:
    texts = _get_texts(arguments, not arguments.no_reference)
    check_destinations(arguments, output=check_sheet_destination)
    keywords = _get_keywords(arguments, options.SheetOptions)
    rows = nodeele.sheet(*texts, path=arguments.output, force=arguments.force, **keywords)
    print_summary(
        f"Drew {len(rows):,} segments into {arguments.output}. Have its column label "
        "filled in with a, b or tie, and then pass it to `nodeele compare --judged`.",
        arguments.output,
    )


def _parse_score_files(entries: list[str]) -> dict[str, list[str]]:
    """Parse each `NAME=FILE_A,FILE_B` in `entries` into a mapping from score name to paths."""
    files: dict[str, list[str]] = {}
    for entry in entries:
        name, _, paths = entry.partition("=")
        if not paths or name in files:
            raise InputError(
                f"--scores must be NAME=FILE_A,FILE_B with a unique NAME, not {entry!r}."
            )
        files[name] = paths.split(",")
    return files


def _get_texts(arguments: Namespace, needs_reference: bool) -> tuple[Any, Any, Any]:
    """Return `sources`, `references` and `outputs` for `compare` and `sheet` from `arguments`."""
    paths = {"-s": arguments.sources, "-r": arguments.references, "-t": arguments.outputs}
    if arguments.tables and any(paths.values()):
        raise InputError(f"The table argument {arguments.tables[0]} is invalid with -s, -r or -t.")
    missing = [flag for flag in paths if not paths[flag] and (needs_reference or flag != "-r")]
    if missing and not arguments.tables:
        raise InputError(
            f"Missing required options: {', '.join(missing)}. Pass -s SOURCE -r REFERENCE "
            "-t OUTPUT_A OUTPUT_B, or a table path."
        )
    return arguments.tables or arguments.sources, _get_references(arguments), arguments.outputs


def _get_references(arguments: Namespace) -> list[Path] | None:
    # A list of strings would be read as the segments of one reference.
    return arguments.references and list(map(Path, arguments.references))


def run_qe_score(arguments: Namespace) -> None:
    output_path = arguments.output
    log_files = _parse_log_files(arguments.logprobs or [])
    line_files = arguments.sources, arguments.outputs
    if any(line_files) and (arguments.tables or not all(line_files)):
        raise InputError("-s SOURCE and -t OUTPUT require each other and are invalid with a table.")
    # A journal cannot be stored beside a pipe or a device.
    has_journal = arguments.mt_model and not is_stream(output_path)
    journal_path = f"{output_path}.resume" if has_journal else None
    inputs = [*(log_files.values() if isinstance(log_files, dict) else log_files)]
    inputs += map(str, Path(arguments.estimator).glob("*")) if arguments.estimator else []
    inputs += [arguments.mt_model] if arguments.mt_model else []
    check_table = partial(check_table_destination, kind_name=writer.SCORED_TABLE)
    check_destinations(arguments, *inputs, output=check_table)
    check_outputs(filter(None, [journal_path]), [*inputs, *output.list_text_paths(arguments)])
    # Two runs would share the journal, and the first to finish would delete it.
    with reserve_output(output_path) if journal_path else nullcontext():
        table = _compute_qe_scores(arguments, log_files, journal_path)
        write_table(table, output_path, arguments.force, writer.SCORED_TABLE)
        if journal_path:
            Path(journal_path).unlink(missing_ok=True)
    print_to_stderr(*table.attrs["notes"])
    score_names = ", ".join(table.attrs["scores"])
    print_summary(f"Wrote {len(table):,} rows to {output_path}, with {score_names}.", output_path)


def _compute_qe_scores(
    arguments: Namespace, log_files: dict[str, str] | list[str], journal_path: str | None
) -> pd.DataFrame:
    keywords = _get_keywords(arguments, options.QeScoreOptions)
    keywords |= {"logprobs": log_files or None, "resume": journal_path}
    keywords["references"] = _get_references(arguments)
    sources = arguments.sources or arguments.tables or None
    try:
        with show_progress() as progress:
            return nodeele.qe_score(sources, arguments.outputs, progress=progress, **keywords)
    except KeyboardInterrupt:
        if journal_path and Path(journal_path).exists():
            print_to_stderr(
                f"The finished part is in {journal_path}. The same command resumes from there."
            )
        raise


def _parse_log_files(entries: list[str]) -> dict[str, str] | list[str]:
    """Return the path of each `SYSTEM=FILE` by system, or `entries` if all are bare paths.

    Either part may contain `=`, so an entry is split where an existing file results.
    """
    if all("=" not in entry or Path(entry).is_file() for entry in entries):
        return entries
    files: dict[str, str] = {}
    for entry in entries:
        splits = [(entry[:i], entry[i + 1 :]) for i in range(len(entry)) if entry[i] == "="]
        candidates = [("", entry), *splits]
        existing = (candidate for candidate in candidates if Path(candidate[1]).is_file())
        system, path = next(existing, candidates[bool(splits)])
        if system in files:
            raise InputError(
                f"--logprobs entry {entry} duplicates the system name {system!r}. Pass one "
                "SYSTEM=FILE per system, as in deepl=FILE."
            )
        files[system] = path
    return files


def run_qe_evaluate(arguments: Namespace) -> None:
    from nodeele.report.files import check_figure_format

    if arguments.plot:
        check_figure_format(arguments.plot)
    check_destinations(arguments, plot=output.check_report_destination)
    keywords = _get_keywords(arguments, options.QeEvaluateOptions)
    result = nodeele.qe_evaluate(arguments.tables, **keywords)
    output.write_results(result, arguments, result.notes, plot=result.plot)


def run_qe_train(arguments: Namespace) -> None:
    from nodeele.api.quality import read_language_pairs
    from nodeele.qe.estimators.estimator import ESTIMATOR_FORMAT

    keywords = _get_keywords(arguments, options.QeTrainOptions)
    # Only an existing directory can be refused for its language pairs.
    needs_language_pairs = Path(arguments.output).is_dir() and not arguments.force
    language_pairs = None
    # Reading a pipe would consume it.
    if needs_language_pairs and not any(map(is_stream, arguments.tables)):
        language_pairs = read_language_pairs(arguments.tables, options.QeTrainOptions(**keywords))
    ESTIMATOR_FORMAT.check_destination(arguments.output, arguments.force, language_pairs)
    with show_progress() as progress:
        estimator = nodeele.qe_train(arguments.tables, progress=progress, **keywords)
    estimator.save(arguments.output, force=arguments.force)
    print_to_stderr(*estimator.notes)
    summary = (
        f"Trained {estimator.name} on {estimator.record.translations:,} translations, and saved "
        f"it as {arguments.output}."
    )
    if estimator.held_out_r is not None:
        summary += f" On held-out sources, r = {estimator.held_out_r:.3f}."
    print_summary(summary)


def run_demo(arguments: Namespace) -> None:
    """Copy the sample data to `arguments.output`, and run the demo commands on it."""
    directory, force = Path(arguments.output), arguments.force
    # The commands would parse a path that begins with a hyphen as an option.
    directory = directory.absolute() if arguments.output[:1] == "-" else directory
    contents = _build_sample_files()
    paths = {name: str(directory / name) for name in (*contents, *_RESULT_NAMES)}
    _check_demo_destinations(paths, force)
    kind = OutputKind("sample file", lambda path: path.read_bytes() == contents[path.name])
    with begin_output_transaction():
        for name, content in contents.items():
            write_bytes(paths[name], content, kind, force)

    print_summary(
        "This English-Greek sample is model-written and model-labelled. It shows how nodeele "
        "is used; its figures are no evidence of anything. To start a corpus of your own, "
        f"copy {paths['judged.tsv']}."
    )
    for command in _DEMO_COMMANDS:
        argv = [paths.get(word, word) for word in command.split()] + ["--force"] * force
        output.print_result(escape_control_characters(f"\n$ nodeele {shlex.join(argv)}\n"))
        command_arguments = build_parser().parse_args(argv)
        resolve_name(command_arguments.handler)(command_arguments)


def _build_sample_files() -> dict[str, bytes]:
    """Return the content of each input file of the demo, by file name."""
    cells = read_tables(SAMPLE_DIRECTORY / "judged.tsv")[0].cells
    lines = {"documents.txt": cells["genre"] + "\t" + cells["doc_id"]}
    lines |= {name: cells[column] for name, column in _COLUMN_BY_FILENAME.items()}
    return {
        **{name: (SAMPLE_DIRECTORY / name).read_bytes() for name in ("judged.tsv", "unjudged.tsv")},
        **{name: "".join(column + "\n").encode() for name, column in lines.items()},
    }


def _check_demo_destinations(paths: dict[str, str], force: bool) -> None:
    from nodeele.models.storage import MODEL_FORMAT

    check_outputs([path for name, path in paths.items() if name != "model"], [])
    MODEL_FORMAT.check_destination(paths["model"], force, ["en-el"])
    check_sheet_destination(paths["sheet.xlsx"], force)
    check_table_destination(paths["predictions.tsv"], force)
    for name in ("report.html", "comparison.html"):
        output.check_report_destination(paths[name], force)


def run_datasets_get(arguments: Namespace) -> None:
    output_path, language_pair = arguments.output, arguments.language_pair
    check_outputs([output_path], [])
    check_table_destination(output_path, arguments.force, writer.DATASET)
    with show_progress() as progress:
        table = nodeele.get_dataset(arguments.name, language_pair=language_pair, progress=progress)
    write_table(table, output_path, arguments.force, writer.DATASET)
    lines = [f"Wrote {len(table):,} rows to {output_path}.", *table.attrs["credit"].split("\n")]
    if is_stdout(output_path):
        print_to_stderr(*lines)
    else:
        print(*map(output.wrap_text, lines), sep="\n")
