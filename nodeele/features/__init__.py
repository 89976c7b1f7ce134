"""Feature extraction: the `FeatureGroup` type, and the multiset operations that groups share.

Stored models compute their features by name, so a released feature keeps its exact value.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import log1p
from typing import Literal, Self

from nodeele.metrics.base import TranslationContext

type Subject = Literal["source", "reference", "translation"]


@dataclass(frozen=True)
class FeatureGroup:
    """Features that one function computes together.

    Attributes:
        name: The name that a feature set can use for all of `features`.
        compute_values: Returns the values in the order of `features`. It is None for encoder
            features, which are computed in batches.
        matrix: The network input: H enters the hidden layer, and A the output layer.
        subject: The text that the features describe.
        features: The catalogue description of each feature, by name.
    """

    name: str
    compute_values: Callable[[TranslationContext], Sequence[float]] | None
    matrix: Literal["H", "A"] = "A"
    subject: Subject = "translation"
    features: dict[str, str] = field(default_factory=dict)

    def add_features(self, **descriptions: str) -> Self:
        """Return a copy with the features in `descriptions`, named with the subject's prefix."""
        added = {prefix_name(self.subject, name): text for name, text in descriptions.items()}
        return replace(self, features=self.features | added)


def prefix_name(subject: Subject, name: str) -> str:
    """Return `name` with the prefix `source_` or `reference_`. A translation has no prefix."""
    return name if subject == "translation" else f"{subject}_{name}"


def apply_log1p(*counts: int) -> list[float]:
    return list(map(log1p, counts))


def mark_matched_items(items: Iterable[Hashable], other_items: Iterable[Hashable]) -> list[bool]:
    """Return a mask of the `items` that have a one-to-one match in `other_items`."""
    # Constructing a Counter takes longer than counting a sentence in a dict.
    remaining: dict[Hashable, int] = {}
    for item in other_items:
        remaining[item] = remaining.get(item, 0) + 1
    is_matched = []
    for item in items:
        if count := remaining.get(item, 0):
            remaining[item] = count - 1
        is_matched.append(count > 0)
    return is_matched


def count_unmatched_items(
    items: Iterable[Hashable], other_items: Iterable[Hashable]
) -> tuple[int, int]:
    """Return the sizes of the multisets `items - other_items` and `other_items - items`."""
    items, other_items = list(items), list(other_items)
    match_count = sum(mark_matched_items(items, other_items))
    return len(items) - match_count, len(other_items) - match_count
