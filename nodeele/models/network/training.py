"""The training of the networks with early stopping, and their export to ONNX.

One compiled training step serves all folds. Weights are its arguments and results, so threads
share the step and no mutable state.
"""

import logging
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np

from nodeele.features.extraction import Features
from nodeele.models import MODELS
from nodeele.models.calibration import compute_loss_z_score, fit_logit_scale
from nodeele.models.examples import RowLayout, ScaledRows
from nodeele.models.linear import LinearModel
from nodeele.models.network import batching
from nodeele.models.network.architecture import build_nodeele_network, build_paper_network
from nodeele.models.network.backend import keras, tf
from nodeele.models.network.batching import Batch, BatchPacker, PaperBatchPacker
from nodeele.models.solver import LinearFitResult
from nodeele.models.training import MIN_DEEP_Z_SCORE, FitResult, TrainingSet

type Weights = dict[str, Any]
type Architecture = Callable[[RowLayout, int], Any]


@dataclass(frozen=True)
class _TrainingSettings:
    """The AdamW hyperparameters and the validation interval."""

    learning_rate: float
    checkpoints_per_epoch: int
    epsilon: float = 1e-7
    weight_decay: float = 0.0


_PAPER_SETTINGS = _TrainingSettings(0.003, checkpoints_per_epoch=8)
_NODEELE_SETTINGS = _TrainingSettings(0.005, 2, epsilon=1e-4, weight_decay=2.0)
_BETA_1, _BETA_2 = 0.9, 0.999
_MAX_PAPER_VALIDATION_PAIRS = 1500
_MIN_STEPS_PER_CHECKPOINT, _MAX_CHECKPOINTS, _MAX_STALLED_CHECKPOINTS = 20, 40, 3
_MIN_RELATIVE_LOSS_REDUCTION = 0.001
# Candidate factors on the correction that the deep layers add to the linear model.
_CORRECTION_FACTORS = (0.5, 1.0, 2.0, 4.0)
# The first version with ScatterND's additive reduction, which the pooling needs.
_ONNX_OPSET = 16

_ARCHITECTURE_WITHOUT_LSTM = partial(build_nodeele_network, with_lstm=False)
_BUILD_LOCK = threading.Lock()


def compile_network(architecture: Architecture, layout: RowLayout) -> CompiledNetwork:
    """Return the network for `architecture` and `layout`, compiled once per process."""
    with _BUILD_LOCK, tf.device("CPU"):
        return _build_cached_network(architecture, layout)


@cache
def _initialise_weights(architecture: Architecture, layout: RowLayout, seed: int) -> Weights:
    with _BUILD_LOCK, tf.device("CPU"):
        variables = _get_named_variables(architecture(layout, seed))
        return {name: tf.constant(variable.numpy()) for name, variable in variables.items()}


def _get_named_variables(model: Any) -> dict[str, Any]:
    """Return the variables of the Keras `model`, keyed by layer and role, as in `lstm.kernel`."""
    return {f"{layer.name}.{v.name}": v for layer in model.layers for v in layer.variables}


class CompiledNetwork:
    """The XLA-compiled forward pass and training step of a network.

    Both run on the CPU: the network is too small to gain from a GPU, and results are reproducible.
    """

    def __init__(self, architecture: Architecture, layout: RowLayout) -> None:
        self._model = model = architecture(layout, 0)
        variables = _get_named_variables(model)
        names_by_id = {id(variable): name for name, variable in variables.items()}
        self._trainable_names = [names_by_id[id(v)] for v in model.trainable_variables]
        self._frozen_names = [names_by_id[id(v)] for v in model.non_trainable_variables]

        weights = {name: tf.TensorSpec(v.shape, v.dtype) for name, v in variables.items()}
        moments = [[weights[name] for name in self._trainable_names]] * 2
        inputs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in model.inputs]
        vectors = [tf.TensorSpec([None])] * 3
        self._run_step = _trace_function(self._update_weights, weights, moments, inputs, *vectors)
        self._run_forward = _trace_function(
            lambda *arguments: self._call_model(*arguments)[0], weights, inputs
        )

    def compute_margins(
        self, weights: Weights, packer: BatchPacker, rows: ScaledRows
    ) -> np.ndarray:
        """Return the logit of each of `rows` under `weights`."""

        def compute_logits(batch: Batch) -> np.ndarray:
            with tf.device("CPU"):
                logits = self._run_forward(weights, batching.pad_batch(batch, packer.capacity))
            return logits.numpy()[: len(batch.pair_slots)]

        return packer.compute_margins(compute_logits, rows)

    def run_training(
        self,
        weights: Weights,
        packer: BatchPacker,
        rows: ScaledRows,
        settings: _TrainingSettings,
        seed: int,
    ) -> Iterator[Weights]:
        """Train on `rows`, initialised with `weights`, and yield periodic weight checkpoints."""
        rng, capacity = np.random.default_rng(seed), packer.capacity
        batch_count = len(list(packer.plan_batches(rows)))
        interval = max(_MIN_STEPS_PER_CHECKPOINT, batch_count // settings.checkpoints_per_epoch)
        epochs = (packer.plan_batches(rows, rng) for _ in count())
        batches = islice(chain.from_iterable(epochs), interval * _MAX_CHECKPOINTS)
        moments = [[np.zeros(weights[name].shape, "f") for name in self._trainable_names]] * 2
        pair_count, learning_rate = 0, settings.learning_rate
        for step, indices in enumerate(batches, start=1):
            pair_count += len(indices)
            # Dividing by the mean batch size weights all pairs equally, in full or partial batches.
            sample_weights = np.full(len(indices), step / pair_count, np.float32)
            bias_correction = np.sqrt(1 - _BETA_2**step)
            coefficients = [
                learning_rate * bias_correction / (1 - _BETA_1**step),
                settings.epsilon * bias_correction,
                learning_rate * settings.weight_decay,
            ]
            inputs = batching.pad_batch(packer.pack_batch(rows[indices]), capacity)
            target = batching.pad_rows(rows.target[indices].astype(np.float32), capacity.pair_count)
            sample_weights = batching.pad_rows(sample_weights, capacity.pair_count)
            vectors = target, sample_weights, np.array(coefficients, np.float32)
            with tf.device("CPU"):
                weights, moments = self._run_step(weights, moments, inputs, *vectors)
            if step % interval == 0:
                yield weights

    def _call_model(
        self, weights: Weights, inputs: list[Any], is_training: bool = False
    ) -> tuple[Any, Weights]:
        """Return the logits of `inputs` under `weights`, and the updated non-trainable state."""
        trainable = [weights[name] for name in self._trainable_names]
        frozen = [weights[name] for name in self._frozen_names]
        logits, frozen = self._model.stateless_call(trainable, frozen, inputs, training=is_training)
        return logits, dict(zip(self._frozen_names, frozen, strict=True))

    def _update_weights(
        self,
        weights: Weights,
        moments: Any,
        inputs: Any,
        target: Any,
        sample_weights: Any,
        coefficients: Any,
    ) -> tuple[Weights, Any]:
        """Return `weights` and `moments` after one AdamW step on the weighted cross-entropy."""
        names = self._trainable_names
        trainable = [weights[name] for name in names]
        with tf.GradientTape() as tape:
            tape.watch(trainable)
            logits, new_weights = self._call_model(weights, inputs, is_training=True)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(target, logits)
            loss = tf.reduce_sum(sample_weights * losses)
        # On TensorFlow, Keras's optimisers hold their state in variables, so AdamW is written out.
        step_size, epsilon, decay = tf.unstack(coefficients, 3)
        means, variances = [], []
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, trainable))
        for name, gradient, mean, variance in zip(names, gradients, *moments, strict=True):
            means.append(_BETA_1 * mean + (1 - _BETA_1) * gradient)
            variances.append(_BETA_2 * variance + (1 - _BETA_2) * gradient**2)
            update = step_size * means[-1] / (tf.sqrt(variances[-1]) + epsilon)
            new_weights[name] = (1 - decay) * weights[name] - update
        return new_weights, [means, variances]


_build_cached_network = cache(CompiledNetwork)


def _trace_function(function: Callable[..., Any], *signature: Any) -> Any:
    compiled = tf.function(function, input_signature=signature, jit_compile=True, autograph=False)
    compiled.get_concrete_function()
    return compiled


@dataclass(frozen=True)
class NetworkScorer:
    """A scorer that runs the default network with `weights`, on top of `linear_model`."""

    network: CompiledNetwork
    weights: Weights
    layout: RowLayout
    linear_model: LinearModel

    def __call__(self, rows: ScaledRows, features: Features) -> np.ndarray:
        packer = BatchPacker(features, self.layout, self.linear_model)
        return self.network.compute_margins(self.weights, packer, rows)


def fit_paper(training_set: TrainingSet) -> FitResult:
    """Train the paper's network on `training_set`, with early stopping on the first inner split."""
    layout, seed, features = training_set.layout, training_set.seed, training_set.features
    network = compile_network(build_paper_network, layout)
    split = training_set.inner_splits[0] if training_set.inner_splits else None
    rows = training_set.get_training_rows(split).sample_rows(MODELS["paper"].max_pairs, seed)
    # The architecture is not antisymmetric, so it is trained on both orders.
    rows, packer = rows.append_swapped_rows(layout), PaperBatchPacker(features, layout)
    weights = _initialise_weights(build_paper_network, layout, seed)
    checkpoints = network.run_training(weights, packer, rows, _PAPER_SETTINGS, seed)

    def score_rows(weights: Weights, rows: ScaledRows, features: Features) -> np.ndarray:
        """Return antisymmetric margins for `rows`, averaged over both orders of each pair."""
        run_network = partial(network.compute_margins, weights, PaperBatchPacker(features, layout))
        return (run_network(rows) - run_network(rows.swap_sides(True, layout))) / 2

    held_out_margins = np.full(len(training_set.rows), np.nan)
    if split is None:
        return FitResult(partial(score_rows, next(checkpoints)), held_out_margins)
    indices = np.random.default_rng(seed).permutation(np.flatnonzero(split.is_validation))
    indices = indices[:_MAX_PAPER_VALIDATION_PAIRS]

    def validate_weights(weights: Weights) -> tuple[float, bool, np.ndarray]:
        margins = score_rows(weights, training_set.rows[indices], features)
        return fit_logit_scale(margins, training_set.examples[indices])[1], True, margins

    weights, held_out_margins[indices] = _select_checkpoint(checkpoints, validate_weights)
    return FitResult(partial(score_rows, weights), held_out_margins)


def fit_deep_layers(
    training_set: TrainingSet, linear_fit: LinearFitResult, with_lstm: bool
) -> FitResult | None:
    """Train the deep layers of the default network on the residuals of a linear model.

    Args:
        training_set: The pairs, whose first inner split is used for early stopping.
        linear_fit: The linear models for that split's training part and for all pairs.
        with_lstm: Whether the network has the LSTM, besides the dense layer.

    Returns:
        The network around the linear model for all pairs, or None if its reduction of the
        validation loss is below `MIN_DEEP_Z_SCORE`.
    """
    inner_model, linear_model = linear_fit.inner_model, linear_fit.scorer
    split, layout, seed = training_set.inner_splits[0], training_set.layout, training_set.seed
    architecture = build_nodeele_network if with_lstm else _ARCHITECTURE_WITHOUT_LSTM
    network = compile_network(architecture, layout)
    rows = training_set.rows[split.is_validation]
    examples = training_set.examples[split.is_validation]
    packer = BatchPacker(training_set.features, layout, inner_model)
    linear_margins = inner_model(rows, training_set.features)

    def validate_weights(weights: Weights) -> tuple[float, bool, tuple[float, np.ndarray]]:
        correction = network.compute_margins(weights, packer, rows) - linear_margins
        loss, factor = min(
            (fit_logit_scale(linear_margins + candidate * correction, examples)[1], candidate)
            for candidate in _CORRECTION_FACTORS
        )
        margins = linear_margins + factor * correction
        z_score = compute_loss_z_score(margins, linear_margins, examples)
        # A smaller reduction does not postpone early stopping.
        return loss, z_score >= MIN_DEEP_Z_SCORE / 2, (factor, margins)

    initial_weights = _initialise_weights(architecture, layout, seed)
    weights = _insert_linear_model(initial_weights, inner_model, layout, correction_factor=1.0)
    training_rows = training_set.get_training_rows(split)
    checkpoints = network.run_training(weights, packer, training_rows, _NODEELE_SETTINGS, seed)
    weights, (factor, margins) = _select_checkpoint(checkpoints, validate_weights)
    if compute_loss_z_score(margins, linear_margins, examples) < MIN_DEEP_Z_SCORE:
        return None
    weights = _insert_linear_model(weights, linear_model, layout, factor)
    scorer, is_logit = NetworkScorer(network, weights, layout, linear_model), linear_fit.is_logit
    # The linear model's margins on the other splits cannot calibrate the network.
    held_out_margins = np.full(len(training_set.rows), np.nan)
    held_out_margins[split.is_validation] = margins
    return FitResult(scorer, held_out_margins, is_logit=is_logit, explainer=linear_fit.explainer)


def create_linear_network_weights(
    linear_model: LinearModel, layout: RowLayout, seed: int
) -> Weights:
    """Return weights with which the default network computes exactly `linear_model`."""
    weights = _initialise_weights(build_nodeele_network, layout, seed)
    return _insert_linear_model(weights, linear_model, layout, correction_factor=0.0)


def _insert_linear_model(
    weights: Weights, linear_model: LinearModel, layout: RowLayout, correction_factor: float
) -> Weights:
    """Return `weights` with `linear_model` in the frozen layers, and the output layer scaled."""
    kernels = np.zeros((2, len(layout.swap_signs)), np.float32)
    kernels[:, : layout.difference_count] = linear_model.shared.features.reshape(2, -1)
    return weights | {
        "output.kernel": weights["output.kernel"] * correction_factor,
        "linear_h.kernel": kernels[:, layout.is_in_matrix_h].reshape(-1, 1),
        "linear_a.kernel": kernels[:, ~layout.is_in_matrix_h].reshape(-1, 1),
    }


def _select_checkpoint[Result](
    checkpoints: Iterator[Weights],
    validate_weights: Callable[[Weights], tuple[float, bool, Result]],
) -> tuple[Weights, Result]:
    """Return the item of `checkpoints` with the lowest validation loss, with early stopping.

    `validate_weights` returns the loss, whether it may count as an improvement, and a result that
    is returned beside the best weights.
    """
    best_loss, stalled_count = np.inf, 0
    for weights in checkpoints:
        loss, is_eligible, result = validate_weights(weights)
        is_improvement = is_eligible and loss < best_loss * (1 - _MIN_RELATIVE_LOSS_REDUCTION)
        stalled_count = 0 if is_improvement else stalled_count + 1
        if loss < best_loss:
            best_loss, best_checkpoint = loss, (weights, result)
        if stalled_count == _MAX_STALLED_CHECKPOINTS:
            break
    return best_checkpoint


def export_onnx(layout: RowLayout, weights: dict[str, np.ndarray]) -> bytes:
    """Return the default network with `weights` as a serialised ONNX graph."""
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    with tf.device("CPU"), tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = build_nodeele_network(layout, seed=0)
        for name, variable in _get_named_variables(model).items():
            variable.assign(weights[name])
        inputs = [keras.InputSpec(t.dtype, t.shape, name=t.name) for t in model.inputs]
        path, options = Path(directory) / "network.onnx", {"opset_version": _ONNX_OPSET}
        model.export(str(path), "onnx", verbose=False, input_signature=[inputs], **options)
        return path.read_bytes()
