"""The arguments of each command: the fields of `nodeele.options`, and input and output paths."""

from argparse import Action, ArgumentParser
from dataclasses import Field, fields
from functools import cache
from typing import Any

from nodeele import options

# The keywords of `add_argument`, and `flags` unless the spelling is that of `_derive_flag`.
type _Argument = dict[str, Any]
type _Arguments = dict[str, _Argument]

_LIST: _Argument = {"nargs": "+", "action": "extend"}


class _JoinAction(Action):
    """An argparse action that joins the values of a repeated option with commas."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        previous = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{previous},{values}" if previous else values)


def _convert_field(option: Field[Any]) -> _Argument:
    metadata, default = option.metadata, option.default
    argument = {"flags": metadata["flags"], "help": metadata["description"]}
    if default is False:
        return argument | {"action": "store_true"}
    argument |= {"metavar": metadata["metavar"], "default": default}
    if default not in (None, ()):
        default_text = ",".join(default) if isinstance(default, tuple) else default
        argument["help"] += f" (default: {default_text})"
    if metadata["is_list"]:
        return argument | _LIST | {"default": [] if default == () else default}
    if option.name == "columns":
        return argument | {"action": _JoinAction}
    return argument | {"type": int if metadata["metavar"] == "N" else str}


def _declare_value(metavar: str, description: str, *flags: str, **keywords: Any) -> _Argument:
    return {"metavar": metavar, "help": description, "flags": flags, **keywords}


def _declare_switch(description: str) -> _Argument:
    return {"action": "store_true", "help": description}


def _declare_tables(metavar: str, description: str, count: str | int = "+") -> _Arguments:
    return {"tables": _declare_value(metavar, description, nargs=count, is_positional=True)}


def _declare_output(metavar: str, description: str, default: str | None = None) -> _Arguments:
    argument = _declare_value(metavar, description, "-o", "--output", default=default)
    return {"output": argument | {"required": default is None}} | _FORCE


_FORCE = {"force": _declare_switch("replace an output file that is edited or otherwise protected")}
_TABLE_OUTPUT = _declare_output("TABLE", ".tsv, .csv, .xlsx, .jsonl (- for stdout)")
_JSON_REPORT = {"json": _declare_value("FILE", "write the report as JSON (- for stdout)")} | _FORCE
_REPORTS = {
    "html": _declare_value("FILE", "write the report as an HTML page"),
    "latex": _declare_value("FILE", "write the report's tables as LaTeX"),
    "figures": _declare_value("DIR", "write the report's figures as SVG files"),
} | _JSON_REPORT
_CORPUS = _declare_tables("CORPUS", ".tsv, .csv, .xlsx or .jsonl, or a WMT directory")
_CORPUS_GROUPS = _CORPUS, options.InputOptions, options.SelectionOptions, options.ReadOptions
_PAIRS = _declare_tables("TABLE", "pairs to judge; no label is needed", 1)
_RATED_TABLES = _declare_tables("TABLE", "translations with a human_score")
_TEXTS = _declare_tables("TABLE", "a pairs or scored table, in place of -s -r -t", "*") | {
    "sources": _declare_value("SRC", "the source text, a segment on each line", "-s", "--source"),
    "references": _declare_value("REF", "one or more reference translations", "-r", "--references")
    | _LIST,
    "outputs": _declare_value("SYS", "each system's output", "-t", "--translations") | _LIST,
}
_STORED_MODEL = {
    "model": _declare_value("MODEL_DIR", "a judge from `nodeele train`"),
    "use_scores": _declare_value("GLOB", "verify that the judge reads these scores", **_LIST),
    "no_reference": _declare_switch("verify that the judge needs no reference"),
}
_COMPARISON_OUTPUTS = {
    "segments": _declare_value("TABLE", "write the decision on each segment"),
    "flags": _declare_value("TABLE", "write every risk flag, with its texts"),
    "fail_if_worse": _declare_switch(
        "exit with 1 if a later system loses significantly to the first, or has more flags"
    ),
} | _REPORTS
_DISAGREEMENTS = {
    "disagreements": _declare_value("SHEET", "write the disputed pairs for a mediator")
}
_PREDICTIONS = {
    "predictions": _declare_value("TABLE", "write each pair's out-of-fold probabilities")
}
_PLOT = {"plot": _declare_value("FILE", "plot each score against human_score (.svg, .png, .pdf)")}
_SHEET_OUTPUT = _declare_output("SHEET", ".xlsx, or else .csv or .tsv")
_MODEL_OUTPUT = _declare_output("MODEL_DIR", "the directory to save the model as")
_ESTIMATOR_OUTPUT = _declare_output("DIR", "the directory to save the estimator as")
_DEMO_OUTPUT = _declare_output(
    "DIR", "the directory for the sample and results (default: %(default)s)", "nodeele-demo"
)
_DATASET = {
    "name": _declare_value(
        "NAME", "as in ted-mqm, or ted-mqm.en-de for one language pair", is_positional=True
    ),
    "language_pair": _declare_value("LP", "only this one, as in en-de", "-l", "--language-pair"),
}
_WORKERS = options.WorkerOptions

# A later group replaces the like-named arguments of an earlier one.
_GROUPS_BY_COMMAND: dict[str, list[_Arguments | type[options.Options]]] = {
    "demo": [_DEMO_OUTPUT, _WORKERS],
    "compare": [_TEXTS, options.ComparisonOptions, _STORED_MODEL, _COMPARISON_OUTPUTS, _WORKERS],
    "sheet": [_TEXTS, options.SheetOptions, _SHEET_OUTPUT],
    "check": [*_CORPUS_GROUPS, _DISAGREEMENTS, _JSON_REPORT],
    "features": [*_CORPUS_GROUPS, options.FeatureOptions, _TABLE_OUTPUT, _WORKERS],
    "cv": [*_CORPUS_GROUPS, options.CrossValidationOptions, _PREDICTIONS, _REPORTS, _WORKERS],
    "train": [*_CORPUS_GROUPS, options.TrainingOptions, _MODEL_OUTPUT, _WORKERS],
    "predict": [_PAIRS, options.PredictionOptions, _STORED_MODEL, _TABLE_OUTPUT, _WORKERS],
    "qe score": [_TEXTS, options.QeScoreOptions, _TABLE_OUTPUT, _WORKERS],
    "qe evaluate": [_RATED_TABLES, options.QeEvaluateOptions, _PLOT, _REPORTS],
    "qe train": [_RATED_TABLES, options.QeTrainOptions, _ESTIMATOR_OUTPUT, _WORKERS],
    "datasets list": [],
    "datasets get": [_DATASET, _TABLE_OUTPUT],
}


@cache
def _collect_arguments(command: str) -> _Arguments:
    """Return the arguments of `command` by name, in the order of its `--help`."""
    arguments: _Arguments = {}
    for group in _GROUPS_BY_COMMAND[command]:
        if isinstance(group, dict):
            arguments |= group
        else:
            arguments |= {option.name: _convert_field(option) for option in fields(group)}
    if command == "check":
        # `check` reads references whenever the corpus has them.
        del arguments["no_reference"]
    return arguments


def _derive_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def get_flag(name: str) -> str:
    """Return the command-line flag for the Python keyword `name`."""
    for arguments in map(_collect_arguments, _GROUPS_BY_COMMAND):
        if flags := arguments.get(name, {}).get("flags"):
            return flags[0]
    # A report's method `to_json` corresponds to --json.
    return _derive_flag(name.removeprefix("to_"))


def add_arguments(parser: ArgumentParser, command: str) -> None:
    """Add the arguments of `command`, such as "qe score", to `parser`."""
    for name, argument in _collect_arguments(command).items():
        keywords = dict(argument)
        flags = keywords.pop("flags", ()) or [_derive_flag(name)]
        if keywords.pop("is_positional", False):
            parser.add_argument(name, **keywords)
        else:
            parser.add_argument(*flags, dest=name, **keywords)
