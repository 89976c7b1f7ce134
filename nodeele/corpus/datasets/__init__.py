"""The catalogue of public data sets, each pinned to a commit of its GitHub repository."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from nodeele.errors import InputError


class Dataset(NamedTuple):
    """An entry of catalogue.toml."""

    name: str
    description: str
    location: str
    licence: str
    citation: str
    language_pairs: list[str]

    @property
    def credit(self) -> list[str]:
        repository, _, commit = self.location.rpartition("/")
        return [
            f"From: https://github.com/{repository}, commit {commit[:7]}",
            f"Licence: {self.licence}",
            f"Cite: {self.citation}",
        ]


_CATALOGUE = tomllib.loads(Path(__file__).with_name("catalogue.toml").read_text(encoding="utf-8"))
DATASETS = {name: Dataset(name, **fields) for name, fields in _CATALOGUE.items()}


def find_dataset(name: str, language_pair: str | None) -> tuple[Dataset, tuple[str, ...]]:
    """Look up a data set and the requested language pairs.

    Args:
        name: A key of `DATASETS`, optionally with a language pair, as in `ted-mqm.en-de`.
        language_pair: The language pair, if `name` has none. Without either, all are selected.

    Returns:
        The data set and the selected language pairs.

    Raises:
        InputError: The data set or the language pair is unknown.
    """
    name, _, pair_in_name = name.lower().partition(".")
    if name not in DATASETS:
        raise InputError(f"Unknown data set {name!r}. The data sets are: {', '.join(DATASETS)}.")
    dataset = DATASETS[name]
    pairs = {pair.lower().replace("_", "-") for pair in (pair_in_name, language_pair) if pair}
    if len(pairs) > 1 or not pairs <= set(dataset.language_pairs):
        raise InputError(
            f"{name} has no language pair {' and '.join(sorted(pairs))}. "
            f"Pass one of: {', '.join(dataset.language_pairs)}."
        )
    return dataset, tuple(pairs or dataset.language_pairs)
