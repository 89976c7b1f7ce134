"""The options of each operation, declared once for the command line and for Python.

A field of these dataclasses is both a keyword of a public function and a flag of its command.
This module has no slow imports, because a command's `--help` reads it.
"""

import inspect
import os
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, FrozenInstanceError, dataclass, field, fields
from inspect import Parameter as Keyword
from typing import Any, ClassVar, Self, dataclass_transform

from nodeele.errors import InputError, Parameter, require_choice

type FilePath = str | os.PathLike[str]
type Names = str | Sequence[str]

DEFAULT_MODELS = ("nodeele", "paper", "svm", "rf", "logistic")
DEFAULT_PASS_COUNT = 30
# The glass-box scores of the QE paper, in the order of their output columns.
GLASS_BOX_SCORES = (
    *("tp", "softmax_ent", "sent_std"),
    *("d_tp", "d_var", "d_combo", "d_lex_sim", "d_lex_match"),
    *("ent_min", "ent_avg", "ent_best"),
)


def declare_option(
    description: str,
    metavar: str | None = None,
    *,
    default: object = None,
    flags: Sequence[str] = (),
    is_list: bool = False,
    choices: Sequence[str] = (),
    limits: tuple[int, int | None] | None = None,
) -> Any:
    """Return a dataclass field whose metadata describes an option.

    Args:
        description: The text in `--help` and in the docstring of the function.
        metavar: The placeholder for the value in `--help`. `N` declares an integer.
        default: The default value. False declares a switch.
        flags: The spellings on the command line, if not the field name with hyphens. Messages
            use the first.
        is_list: Whether the flag takes several values and may be repeated.
        choices: The permitted values.
        limits: The inclusive minimum and maximum. A maximum of None is unbounded.
    """
    metadata = {"description": description, "choices": choices, "limits": limits}
    syntax = {"flags": flags, "metavar": metavar or "|".join(choices), "is_list": is_list}
    return field(default=default, metadata=metadata | syntax)


def declare_switch(description: str, *flags: str) -> Any:
    """Return a Boolean dataclass field with the help text `description` and the default False."""
    return declare_option(description, default=False, flags=flags)


def declare_list(description: str, metavar: str = "NAME", default: object = None) -> Any:
    """Return a dataclass field for a repeatable, multi-value flag with the default `default`."""
    return declare_option(description, metavar, default=default, is_list=True)


# Options that unrelated dataclasses share.
_ALLOW_INPUT_MISMATCH = declare_switch(
    "continue although the input looks shifted, swapped or in another language"
)
_LOWER_IS_BETTER = declare_switch("human_score is a rank or a penalty")
_NO_REFERENCE = declare_switch("use no reference translation, and require none in the input")
_GLOSSARY = declare_option("source terms and their required translations", "TABLE")
_DOCS = declare_option("the document of each line", "FILE")
_METRICS = declare_list("further metrics or score columns to report", default=())
_SEED = declare_option("the random seed", "N", default=0, limits=(0, 2**32 - 1))
_LOG_BASE = declare_option(
    "the base of the log-probabilities, if their file does not state it", "e|2|10"
)
_PREFIX = declare_option("the instruction for the MT model, in place of its default", "TEXT")


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class Options:
    """The base class, whose subclasses are immutable dataclasses with keyword-only fields.

    Each field needs a default, and is checked against its declared `choices` and `limits`. The
    subclasses share these methods, because generating them for each one would slow `--help`.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclass(cls, init=False, repr=False, eq=False, kw_only=True)

    def __init__(self, **keywords: Any) -> None:
        defaults = {option.name: option.default for option in fields(self)}
        if unknown_names := keywords.keys() - defaults:
            raise TypeError(f"Got an unexpected keyword argument {min(unknown_names)!r}.")
        vars(self).update(defaults | keywords)
        self.__post_init__()

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"Field {name!r} is immutable. Use dataclasses.replace.")

    @classmethod
    def from_attributes(cls, source: object, **overrides: Any) -> Self:
        """Return an instance with field values from the attributes of `source` and `overrides`."""
        names = [option.name for option in fields(cls) if hasattr(source, option.name)]
        return cls(**{name: getattr(source, name) for name in names} | overrides)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None and option.default is None:
                continue
            if choices := option.metadata.get("choices"):
                require_choice(option.name, value, choices)
            if limits := option.metadata.get("limits"):
                _require_range(option.name, value, *limits)


def _require_range(name: str, value: int, minimum: int, maximum: int | None) -> None:
    if value < minimum or (maximum is not None and value > maximum):
        expected = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise InputError(t"{Parameter(name)} must be {expected}, not {value}.")


def _parse_names(parameter_name: str, value: object, example: str) -> tuple[str, ...]:
    """Return the distinct names in `value`, a comma-separated string or a sequence of them."""
    # A scikit-learn ensemble is iterable too, so it is recognised by its `fit`.
    is_sequence = isinstance(value, Iterable) and not hasattr(value, "fit")
    items: Any = value if is_sequence and not isinstance(value, str) else [value]
    names: list[str] = []
    for item in items:
        if not isinstance(item, str):
            raise InputError(
                t"{Parameter(parameter_name)} must contain strings, not {type(item).__name__}. "
                t"Pass a name such as {example}, or a plug-in name. For a custom estimator, use "
                t"nodeele.feature_table."
            )
        names += map(str.strip, item.split(","))
    return tuple(dict.fromkeys(names))


class TextOptions(Options):
    """The options for the character encoding and the column mapping of input files."""

    language_pair: str | None = declare_option(
        "the language pair of text that states none, as in en-el",
        "LP",
        flags=("-l", "--language-pair"),
    )
    encoding: str | None = declare_option("the encoding of the input, if not UTF-8", "NAME")
    columns: str | Mapping[str, str] | None = declare_option(
        "the input's names for the standard columns, as in source=Quelle", "NAMES"
    )


class InputOptions(TextOptions):
    """The options of an operation that reads and validates input texts."""

    allow_input_mismatch: bool = _ALLOW_INPUT_MISMATCH


class SelectionOptions(Options):
    """The options that filter the rows of a corpus."""

    systems: Sequence[str] | None = declare_list("keep only these systems of a table")
    genre: Names | None = declare_list(
        "keep only these genres of a table, or set the genre of line files", "G"
    )


class JudgmentOptions(Options):
    """The options for parsing human labels and scores."""

    labels: str | Mapping[str, object] | None = declare_option(
        "the coding of the labels, as in a=1,b=2,tie=0", "CODING"
    )
    lower_is_better: bool = _LOWER_IS_BETTER
    higher_is_better: bool = declare_switch("confirm human scores that look reversed")
    mediator: str | None = declare_option(
        "the annotator, or file, that resolves disagreements", "NAME"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lower_is_better and self.higher_is_better:
            raise InputError(
                t"Pass {Parameter('lower_is_better', True)} or "
                t"{Parameter('higher_is_better', True)}, not both."
            )


class ReadOptions(JudgmentOptions, TextOptions):
    """The options of `read_corpus`."""

    z_normalise: bool = declare_switch(
        "standardise each annotator's scores", "--z-normalise", "--z-normalize"
    )
    no_reference: bool = _NO_REFERENCE


class FeatureOptions(Options):
    """The options of `feature_table`."""

    features: FilePath = declare_option(
        "a feature set: default, legal, medical, paper, metrics, or a TOML file",
        "NAME|FILE.toml",
        default="default",
    )
    glossary: Any = _GLOSSARY
    use_scores: Names | None = declare_list(
        "score columns to append as features, as in 'metric_*'", "GLOB"
    )
    encoder: FilePath | None = declare_option(
        "add features from a pretrained encoder: default (LaBSE, 1.9 GB), a name on the Hugging "
        "Face hub, or a directory",
        "default|NAME|DIR",
    )
    no_reference: bool = _NO_REFERENCE
    allow_input_mismatch: bool = _ALLOW_INPUT_MISMATCH


class TrainingOptions(FeatureOptions, SelectionOptions):
    """The options of `train`."""

    smote: str = declare_option(
        "oversample the side that wins less often; auto does so for two unequal systems",
        default="auto",
        choices=("auto", "on", "off"),
    )
    from_scratch: bool = declare_switch("do not initialise the model from a built-in judge")
    seed: int = _SEED


class CrossValidationOptions(TrainingOptions):
    """The options of `cross_validate`. `models` and `metrics` become tuples of distinct names."""

    smote: str = declare_option(
        "oversample the side that wins less often; auto does so for two unequal systems, and "
        "both reports each model with and without it",
        default="auto",
        choices=("auto", "on", "off", "both"),
    )
    folds: int | None = declare_option(
        "the number of folds: 10 by default, or 3 for each system if the split is by system",
        "N",
        limits=(2, None),
    )
    split: str = declare_option(
        "the unit of which a test fold shares none with its training data",
        default="document",
        choices=("document", "genre", "system"),
    )
    models: Sequence[str] = declare_option(
        "the models to train, among them nodeele_no_lstm, or plug-in judges, separated by commas",
        "LIST",
        default=DEFAULT_MODELS,
    )
    metrics: Sequence[str] = _METRICS
    per_genre: bool = declare_switch("train on each genre separately, as the paper does")
    learning_curve: bool = declare_switch(
        "also train on subsets of each fold's labels, to show whether more labels would help"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "models", _parse_names("models", self.models, "logistic"))
        object.__setattr__(self, "metrics", _parse_names("metrics", self.metrics, "chrf"))
        if self.per_genre and self.split == "genre":
            raise InputError(
                t"{Parameter('per_genre', True)} is invalid with {Parameter('split', 'genre')}, "
                t"which excludes the test genre from the training data."
            )


class PredictionOptions(InputOptions):
    """The options of `predict`."""

    judge: Any = declare_list(
        "the judge: built-in (the default), a metric such as chrf, a score column or a plug-in"
    )
    encoder: FilePath | None = declare_option(
        "default selects the built-in encoder judge; for a trained judge, the location of its "
        "encoder",
        "default|NAME|DIR",
    )


class ComparisonOptions(JudgmentOptions, SelectionOptions, PredictionOptions):
    """The options of `compare`. `metrics` becomes a tuple of distinct names."""

    docs: Any = _DOCS
    judged: Any = declare_list("completed sheets or judged tables that decide the verdict", "SHEET")
    glossary: Any = _GLOSSARY
    scores: Any = declare_list(
        "external scores that the judge needs: a number per line, or COMET's or MetricX's output",
        "NAME=FILE_A,FILE_B",
    )
    metrics: Sequence[str] = _METRICS

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "metrics", _parse_names("metrics", self.metrics, "chrf"))


class SheetOptions(SelectionOptions, InputOptions):
    """The options of `sheet`."""

    docs: Any = _DOCS
    judged: Any = declare_list("earlier sheets, completed or not, whose rows to exclude", "SHEET")
    size: int = declare_option(
        "the number of rows", "N", default=100, flags=("-n", "--size"), limits=(1, None)
    )
    no_reference: bool = _NO_REFERENCE
    seed: int = _SEED


class QeScoreOptions(InputOptions):
    """The options of `qe_score`."""

    docs: Any = _DOCS
    split: Names | None = declare_list("keep only these values of the column split")
    scores: Names | None = declare_list(
        f"the scores to compute, of {', '.join(GLASS_BOX_SCORES)}, heads", "LIST"
    )
    tokens: bool = declare_switch("add each token's log-probability and entropy")
    estimator: Any = declare_option("add the score of this trained estimator", "DIR")
    logprobs: Any = declare_list("an engine's token log-probabilities", "[SYSTEM=]FILE")
    log_base: str | float | None = _LOG_BASE
    mt_model: FilePath | None = declare_option(
        "the MT model to score with: Marian (OPUS-MT), M2M100, NLLB or T5", "NAME|DIR"
    )
    prefix: str | None = _PREFIX
    passes: int = declare_option(
        "the MT model's passes with dropout", "N", default=DEFAULT_PASS_COUNT, limits=(2, 1000)
    )
    dev: Any = declare_list("rated translations for selecting ent_best's attention head", "TABLE")
    head: str | tuple[int, int] | None = declare_option(
        "the attention head of ent_best, counted from 1", "LAYER,HEAD"
    )
    skip_long: bool = declare_switch("leave texts unscored that exceed the MT model's length limit")
    seed: int = _SEED


class QeEvaluateOptions(InputOptions):
    """The options of `qe_evaluate`."""

    split: Names | None = declare_list("the values of the column split to use: test* by default")
    lower_is_better: bool = _LOWER_IS_BETTER
    scores: Names | None = declare_list(
        "the score columns to correlate: all qe_* and metric_* by default", "GLOB"
    )
    dev: Any = declare_list("rated translations for selecting the best qe_head_* column", "TABLE")


class QeTrainOptions(InputOptions):
    """The options of `qe_train`."""

    split: Names | None = declare_list("the values of the column split to use: train* by default")
    lower_is_better: bool = _LOWER_IS_BETTER
    kind: str | None = declare_option(
        "the architecture: birnn (BERT-BiRNN) with an encoder, predest with an MT model, and else "
        "light",
        choices=("light", "birnn", "predest"),
    )
    use_scores: Names | None = declare_list("light: score columns to use as inputs", "GLOB")
    log_base: str | float | None = _LOG_BASE
    encoder: FilePath | None = declare_option(
        "birnn: the encoder, multilingual BERT by default", "NAME|DIR"
    )
    mt_model: FilePath | None = declare_option(
        "predest: the MT model whose decoder states are the input", "NAME|DIR"
    )
    prefix: str | None = _PREFIX
    name: str | None = declare_option("the name of the output column: qe_KIND by default", "NAME")
    seed: int = _SEED


class WorkerOptions(Options):
    """The options of `workers`."""

    jobs: int | None = declare_option(
        "the maximum number of cores: all by default, or with -1", "N", flags=("--jobs", "-j")
    )
    scheduler: str | None = declare_option(
        "run on this Dask cluster, as in tcp://HOST:8786", "ADDRESS"
    )
    device: str | None = declare_option(
        "the device for pretrained models, as in cpu, cuda:1 or mps", "NAME"
    )


def document_options[Function: Callable[..., Any]](
    options_class: type[Options],
) -> Callable[[Function], Function]:
    """Return a decorator that shows the fields of `options_class` as a function's keywords.

    The function takes `**keywords` and passes them to `options_class`, which raises `TypeError`
    for an unknown one. It is not wrapped: only its signature and its docstring change. The
    descriptions replace the line `**keywords` of the docstring's `Args:` section.
    """

    def update_documentation(function: Function) -> Function:
        signature = inspect.signature(function, annotation_format=Format.STRING)
        parameters = {n: p for n, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
        types: dict[str, str] = {}
        for base in reversed(options_class.__mro__):
            types |= get_annotations(base, format=Format.STRING)
        lines = []
        for option in fields(options_class):
            name, default = option.name, option.default
            keyword = Keyword(name, Keyword.KEYWORD_ONLY, default=default, annotation=types[name])
            parameters.setdefault(name, keyword)
            choices = ", ".join(option.metadata["choices"])
            suffix = f" (one of {choices})" if choices else ""
            lines.append(f"{name}: {option.metadata['description']}{suffix}.")
        vars(function)["__signature__"] = signature.replace(parameters=[*parameters.values()])
        function.__doc__ = (function.__doc__ or "").replace("**keywords", "\n    ".join(lines))
        return function

    return update_documentation
