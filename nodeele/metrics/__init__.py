"""The registry of translation metrics."""

from collections.abc import Collection
from typing import get_protocol_members

from nodeele.errors import InputError
from nodeele.metrics.base import Metric, ScoreColumnMetric
from nodeele.registry import Registry

_BUILT_IN_REFERENCES = {
    "bleu": "nodeele.metrics.lexical:BLEU",
    "chrf": "nodeele.metrics.lexical:CHRF",
    "meteor": "nodeele.metrics.lexical:METEOR",
    "wer": "nodeele.metrics.lexical:WER",
    "risks": "nodeele.metrics.risks:RiskCount",
}
# A component is a metric, or its class if the constructor takes no arguments.
METRICS: Registry[Metric | type[Metric]] = Registry("nodeele.metrics", _BUILT_IN_REFERENCES)
# Every comparison with references reports these.
DEFAULT_METRIC_NAMES = ("bleu", "chrf", "meteor", "wer")


def get_metric(name: str, score_names: Collection[str] = ()) -> Metric:
    """Return the registered metric or the score column metric for `name`.

    Args:
        name: A key of `METRICS`, or one of `score_names`.
        score_names: The score columns of the input, such as `metric_COMET` and `qe_tp`.

    Returns:
        The metric. Call it through `apply_metric`.

    Raises:
        InputError: If `name` is unknown, or its plug-in does not implement `Metric`.
    """
    if name in score_names:
        return ScoreColumnMetric(name)
    if name not in METRICS:
        choices = ", ".join([*METRICS, *score_names])
        raise InputError(f"Unknown metric or score column {name!r}. Valid values: {choices}.")
    component = METRICS[name]
    metric = component() if isinstance(component, type) else component
    if missing := sorted(key for key in get_protocol_members(Metric) if not hasattr(metric, key)):
        raise InputError(f"The metric {name!r} lacks required attributes: {', '.join(missing)}.")
    return metric
