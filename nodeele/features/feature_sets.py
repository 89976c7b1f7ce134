"""The catalogue of all features, and the feature sets that select from it."""

import tomllib
from collections.abc import Container
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Self

from nodeele.corpus.glossary import Glossary
from nodeele.errors import InputError, Parameter
from nodeele.features import FeatureGroup, apply_log1p, overlap, similarity, source, surface
from nodeele.features.encoder import ENCODER_FEATURES, ENCODER_GROUPS, SOURCE_GROUP, EncoderId
from nodeele.file_io import PathLike
from nodeele.metrics.base import TranslationContext
from nodeele.metrics.risks import CHECKS, run_check


def _create_risk_group(check_name: str, description: str) -> FeatureGroup:
    def count_spans(context: TranslationContext) -> list[float]:
        return apply_log1p(len(run_check(context, check_name) or ()))

    name = f"{check_name}_risk"
    return FeatureGroup(name, count_spans, features={name: f"{description} (log)"})


RISK_GROUPS = tuple(
    _create_risk_group(name, check.feature_description)
    for name, check in CHECKS.items()
    if check.feature_description
)
GROUPS = (
    *surface.PAPER_GROUPS,
    *overlap.GROUPS,
    *surface.TYPOGRAPHY_GROUPS,
    *similarity.GROUPS,
    *RISK_GROUPS,
    *source.GROUPS,
    *ENCODER_GROUPS,
)
GROUP_BY_FEATURE = {name: group for group in GROUPS for name in group.features}
_TERM_FEATURE = "term_risk"
_SOURCE_BASED_FEATURES = {name for group in source.GROUPS for name in group.features}
REFERENCE_FREE_FEATURES = {
    *_SOURCE_BASED_FEATURES,
    *SOURCE_GROUP.features,
    *(name for name, group in GROUP_BY_FEATURE.items() if group.subject == "source"),
    *(n for n, g in GROUP_BY_FEATURE.items() if g.name in ("length", "noise", "typography")),
    *("words_to_source", "characters_to_source", "longest_word_to_source", _TERM_FEATURE),
    *("sentence_ends", "lost_sentences", "marks_not_in_source", "source_marks_lost"),
}

# A wheel installs the top-level features/ directory of the repository as sets/.
_WHEEL_DIRECTORY = Path(__file__).parent / "sets"
_REPOSITORY_DIRECTORY = Path(__file__).parents[2] / "features"
FEATURE_SET_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _REPOSITORY_DIRECTORY


@dataclass(frozen=True)
class FeatureSet:
    """The inputs of a model.

    Attributes:
        name: The name of a built-in set, or the file name of a custom set.
        features: The feature names, in catalogue order.
        glossary: The terms for `term_risk`, or None.
        scores: The external score columns that are appended to the features.
        reads_reference: Whether the features use the references.
        encoder: The pretrained encoder for the encoder features, or None.
    """

    name: str
    features: tuple[str, ...]
    glossary: Glossary | None = None
    scores: tuple[str, ...] = ()
    reads_reference: bool = True
    encoder: EncoderId | None = None

    @property
    def signature(self) -> dict[str, str]:
        scores = {"scores": "+".join(self.scores)} if self.scores else {}
        reference = {} if self.reads_reference else {"reference": "none"}
        glossary = {"glossary": self.glossary.digest} if self.glossary else {}
        return {"features": self.name, **glossary, **scores, **reference}

    @property
    def needs_encoder(self) -> bool:
        return not set(self.features).isdisjoint(ENCODER_FEATURES)

    def add_glossary(self, glossary: Glossary) -> Self:
        """Return a copy with `glossary` and the feature `term_risk`."""
        features = _sort_features({*self.features, _TERM_FEATURE})
        return replace(self, features=features, glossary=glossary)

    def add_encoder(self, encoder: EncoderId) -> Self:
        """Return a copy with `encoder`, and with all its features unless `features` has any."""
        added = () if self.needs_encoder else ENCODER_FEATURES
        return replace(self, features=_sort_features({*self.features, *added}), encoder=encoder)

    def drop_reference_features(self) -> Self:
        """Return a copy with the source-based features instead of those that need a reference."""
        names = REFERENCE_FREE_FEATURES.intersection(self.features) | _SOURCE_BASED_FEATURES
        return replace(self, features=_sort_features(names), reads_reference=False)


def _sort_features(names: Container[str]) -> tuple[str, ...]:
    return tuple(name for name in GROUP_BY_FEATURE if name in names)


def list_built_in_sets() -> list[str]:
    return sorted(path.stem for path in FEATURE_SET_DIRECTORY.glob("*.toml"))


def load_feature_set(name_or_path: PathLike = "default") -> FeatureSet:
    """Return the built-in or custom `FeatureSet` that `name_or_path` identifies.

    Args:
        name_or_path: The name of a built-in set, or the path of a TOML file with the keys
            `description`, `extends`, `include` and `exclude`.

    Returns:
        The set, with no glossary, scores or encoder.

    Raises:
        InputError: If the file is unreadable or invalid, or selects no translation feature.
    """
    built_in_names = list_built_in_sets()
    is_built_in = name_or_path in built_in_names
    path = FEATURE_SET_DIRECTORY / f"{name_or_path}.toml" if is_built_in else Path(name_or_path)
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(
            t"Unknown feature set {str(name_or_path)!r}. {Parameter('features')} must be one of "
            t"{', '.join(built_in_names)}, or the path of a TOML file."
        ) from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if unknown := sorted(settings.keys() - {"description", "extends", "include", "exclude"}):
        raise InputError(
            f"{path}: the key {unknown[0]} is not description, extends, include or exclude."
        )

    names = _expand_names(settings, "include", path)
    if (parent := settings.get("extends")) is not None:
        if parent not in built_in_names:
            choices = ", ".join(built_in_names)
            raise InputError(f"{path}: extends must be one of {choices}, not {parent!r}.")
        names.update(load_feature_set(parent).features)
    names -= _expand_names(settings, "exclude", path)
    if not any(GROUP_BY_FEATURE[name].subject == "translation" for name in names):
        raise InputError(
            f"{path} selects no translation feature. Add one, such as chrf, to the key include."
        )
    return FeatureSet(path.stem if is_built_in else path.name, _sort_features(names))


def _expand_names(settings: dict[str, object], key: str, path: Path) -> set[str]:
    """Return the features that the feature and group names in `settings[key]` denote."""
    names = settings.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f'{path}: {key} must be a list of names such as ["chrf"], not {names!r}.')
    expansions = {name: {name} for name in GROUP_BY_FEATURE}
    expansions |= {group.name: set(group.features) for group in GROUPS}
    for name in names:
        if name not in expansions:
            hint = "".join(f" Did you mean {m}?" for m in get_close_matches(name, expansions, 1))
            raise InputError(f"{path}: {key} has the unknown feature or group {name!r}.{hint}")
    return {feature for name in names for feature in expansions[name]}


def render_catalogue() -> str:
    """Return the Markdown of features/CATALOGUE.md."""
    lines = [
        "# Feature catalogue",
        "",
        "Generated by `python -m nodeele.features.feature_sets > features/CATALOGUE.md`.",
        "A feature set names features or whole groups. Matrix H enters the hidden layer, and",
        "matrix A the output layer. (log) marks log(1 + count), and † a reference-free feature.",
        '"It" is the text that the group describes.',
    ]
    for group in GROUPS:
        summary = f"Of the {group.subject}; matrix {group.matrix}."
        summary += " These need an encoder." if group in ENCODER_GROUPS else ""
        lines += ["", f"## {group.name}", "", summary, "", "| Feature | Meaning |", "| --- | --- |"]
        for name, description in group.features.items():
            lines.append(f"| `{name}`{' †' * (name in REFERENCE_FREE_FEATURES)} | {description} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_catalogue())
