"""The option declarations, as the public functions and the command line expose them."""

import ast
import inspect
import re
from dataclasses import FrozenInstanceError, fields, replace
from pathlib import Path

import pytest

import nodeele
from nodeele import options
from nodeele.cli.arguments import _GROUPS_BY_COMMAND, _collect_arguments, get_flag
from nodeele.cli.main import build_parser

OPERATIONS = [
    ("read_corpus", options.ReadOptions, "cv t"),
    ("feature_table", options.FeatureOptions, "features t -o o"),
    ("train", options.TrainingOptions, "train t -o o"),
    ("cross_validate", options.CrossValidationOptions, "cv t"),
    ("predict", options.PredictionOptions, "predict t -o o"),
    ("compare", options.ComparisonOptions, "compare t"),
    ("sheet", options.SheetOptions, "sheet t -o o"),
    ("qe_score", options.QeScoreOptions, "qe score t -o o"),
    ("qe_evaluate", options.QeEvaluateOptions, "qe evaluate t"),
    ("qe_train", options.QeTrainOptions, "qe train t -o o"),
]
# A complete example command, in backticks or indented, is the same advice in both interfaces.
COMMAND_PATTERN = re.compile(r"(`|\n {4})nodeele [^`\n]*")
FLAG_PATTERN = re.compile(r"(?<![\w\[-])--?[a-z][a-z-]*")


@pytest.mark.parametrize(("function_name", "options_class", "command"), OPERATIONS)
def test_function_and_command_expose_each_option_with_its_default(
    function_name, options_class, command
):
    function = getattr(nodeele, function_name)
    parameters = inspect.signature(function).parameters
    for option in fields(options_class):
        assert parameters[option.name].default == option.default
        assert f"\n    {option.name}: {option.metadata['description']}" in function.__doc__
    arguments = build_parser().parse_args(command.split())
    assert vars(options_class()).keys() <= vars(arguments).keys()
    assert vars(options_class.from_attributes(arguments)) == vars(options_class())
    with pytest.raises(TypeError, match="unexpected keyword argument 'sede'"):
        function("absent.tsv", sede=1)


def test_worker_options_match_the_signature_of_workers():
    parameters = inspect.signature(nodeele.workers).parameters
    assert {name: p.default for name, p in parameters.items()} == vars(options.WorkerOptions())


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"seed": 2**32}, "`seed` must be from 0 to 4294967295, not 4294967296."),
        ({"folds": 1}, "`folds` must be at least 2, not 1."),
        ({"split": "year"}, "`split` takes document, genre, system, not 'year'."),
    ],
)
def test_invalid_value_raises_with_the_python_keyword(keywords, expected_message):
    with pytest.raises(nodeele.InputError) as raised:
        options.CrossValidationOptions(**keywords)
    assert str(raised.value) == expected_message


@pytest.mark.parametrize("models", ["svm, rf,svm", ["svm", "rf"], ("svm,rf", "svm")])
def test_model_names_are_split_and_deduplicated(models):
    assert options.CrossValidationOptions(models=models).models == ("svm", "rf")


def test_options_are_immutable_and_replace_validates():
    original = options.SheetOptions(size=5)
    with pytest.raises(FrozenInstanceError, match="'size'"):
        original.size = 6
    assert vars(replace(original, seed=1)) == vars(original) | {"seed": 1}
    with pytest.raises(nodeele.InputError, match="`size` must be at least 1"):
        replace(original, size=0)


def test_repeated_flags_accumulate():
    argv = "cv t --columns source=a --columns label=b --metrics x y --metrics z"
    arguments = build_parser().parse_args(argv.split())
    assert (arguments.columns, arguments.metrics) == ("source=a,label=b", ["x", "y", "z"])


def test_messages_use_the_documented_flag_spellings():
    names = "language_pair", "sources", "references", "outputs", "size", "model", "jobs", "mt_model"
    assert " ".join(map(get_flag, names)) == "-l -s -r -t -n --model --jobs --mt-model"


def iterate_library_nodes():
    """Yield the location and the node of all syntax outside the command line and the options."""
    package = Path(nodeele.__file__).parent
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] not in ("cli", "options.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                yield f"{path.relative_to(package)}:{getattr(node, 'lineno', 0)}", node


def test_library_strings_contain_no_cli_flags():
    flags = {
        flag
        for arguments in map(_collect_arguments, _GROUPS_BY_COMMAND)
        for name, argument in arguments.items()
        for flag in (get_flag(name), *argument.get("flags", ()))
    }
    violations = [
        (location, flag)
        for location, node in iterate_library_nodes()
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for flag in flags.intersection(FLAG_PATTERN.findall(COMMAND_PATTERN.sub("", node.value)))
    ]
    assert violations == []


def test_each_parameter_in_a_message_has_a_flag():
    names = {
        name for arguments in map(_collect_arguments, _GROUPS_BY_COMMAND) for name in arguments
    }
    references = [
        (location, node.args[0].value)
        for location, node in iterate_library_nodes()
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("Parameter", "require_choice")
        and isinstance(node.args[0], ast.Constant)
    ]
    names.add("to_json")
    assert get_flag("to_json") == "--json"
    assert len(references) > 50
    assert [(location, name) for location, name in references if name not in names] == []
