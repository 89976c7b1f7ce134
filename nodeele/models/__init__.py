"""Pairwise judges, the training of models, and their storage.

This module registers the trainable models and imports them lazily: TensorFlow is slow to import.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from nodeele.errors import require_choice
from nodeele.registry import IMPORT_LOCK

if TYPE_CHECKING:
    from nodeele.models.training import FitFunction


@dataclass(frozen=True)
class ModelSpec:
    """The properties of a model that are known without importing it.

    Attributes:
        reference: The `module:attribute` of its fit function, relative to this package.
        max_pairs: The size of the random sample that it is trained on, if there are more pairs.
        feature_set_name: A feature set that it always uses, in place of the requested one.
        supports_prior: Whether it can be initialised from a built-in judge.
        is_network: Whether its training may import TensorFlow.
    """

    reference: str = ""
    max_pairs: int | None = None
    feature_set_name: str | None = None
    supports_prior: bool = False
    is_network: bool = False

    def import_fit_function(self) -> FitFunction:
        with IMPORT_LOCK:
            return resolve_name(f"{__name__}.{self.reference}")


MODELS = {
    "nodeele": ModelSpec("default_model:fit_nodeele", supports_prior=True, is_network=True),
    "nodeele_no_lstm": ModelSpec(
        "default_model:fit_nodeele_without_lstm", supports_prior=True, is_network=True
    ),
    "paper": ModelSpec(
        "network.training:fit_paper", max_pairs=6000, feature_set_name="paper", is_network=True
    ),
    "svm": ModelSpec("baselines:fit_svm", max_pairs=20_000),
    "rf": ModelSpec("baselines:fit_forest", max_pairs=30_000),
    "logistic": ModelSpec("baselines:fit_logistic"),
}


def get_model_spec(name: str) -> ModelSpec:
    """Return the specification of the model `name`, or a default one for a registered judge.

    Raises:
        InputError: `name` is neither in `MODELS` nor in `JUDGES`.
    """
    if name in MODELS:
        return MODELS[name]
    from nodeele.models.judge import JUDGES

    require_choice("models", name, [*MODELS, *JUDGES])
    return ModelSpec()
