"""Inference with an exported network, on onnxruntime and without TensorFlow."""

import os

# onnxruntime sends telemetry on each model, unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from nodeele.features.extraction import Features
from nodeele.models.examples import RowLayout, ScaledRows
from nodeele.models.linear import LinearModel
from nodeele.models.network.batching import INPUT_NAMES, Batch, BatchPacker, TextlessBatchPacker

# This covers a process that had imported onnxruntime already.
onnxruntime.disable_telemetry_events()

_LOG_LEVEL_FATAL = 4


class OnnxScorer:
    """A scorer that runs the serialised ONNX `graph`, with the offsets of `linear_model`."""

    def __init__(
        self, graph: bytes, layout: RowLayout, linear_model: LinearModel, has_deep_layers: bool
    ) -> None:
        self.graph, self.layout, self.linear_model = graph, layout, linear_model
        self._has_deep_layers = has_deep_layers
        self.needs_tokens = has_deep_layers or linear_model.has_ngram_weights
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_LEVEL_FATAL
        # A single thread sums a text's windows in a fixed order, so results are bit-reproducible.
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Return the constructor's arguments, because an `InferenceSession` cannot be pickled."""
        return type(self), (self.graph, self.layout, self.linear_model, self._has_deep_layers)

    def __call__(self, rows: ScaledRows, features: Features) -> np.ndarray:
        packer_type = BatchPacker if self._has_deep_layers else TextlessBatchPacker
        packer = packer_type(features, self.layout, self.linear_model)
        return packer.compute_margins(self._compute_logits, rows)

    def _compute_logits(self, batch: Batch) -> np.ndarray:
        return self._session.run(None, dict(zip(INPUT_NAMES, batch, strict=True)))[0]
