"""The recurrent estimator: a bidirectional GRU with attention over sequences of frozen vectors.

With BERT's vectors of the source and the translation it is BERT-BiRNN (Blain et al. 2020). With a
translation model's decoder states it is the Predictor-Estimator (Kim et al. 2017). It runs on the
CPU, where results are reproducible, and which leaves the GPU to the pretrained model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import numpy as np

from nodeele.models.examples import assign_groups_to_folds
from nodeele.models.network.backend import keras, tf
from nodeele.parallel import batch_by_length

layers, ops = keras.layers, keras.ops
type Arrays = dict[str, np.ndarray]

_PROJECTION_SIZE, _HIDDEN_SIZE, _DROPOUT_RATE, _LEARNING_RATE = 128, 50, 0.3, 0.0005
_TRAINING_BATCH_TOKENS, _PREDICTION_BATCH_TOKENS = 1200, 8000
_MAX_EPOCHS, _MAX_EPOCHS_WITHOUT_IMPROVEMENT, _VALIDATION_FOLD_COUNT = 30, 2, 8
_SCALING_SAMPLE_SIZE = 500


@dataclass(frozen=True)
class Inputs:
    """The vector sequences, one or two per translation, that are the input of the GRU."""

    sequences: list[tuple[np.ndarray, ...]]

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)([self.sequences[row] for row in rows])

    def batch_rows(self, token_limit: int) -> Iterator[list[int]]:
        return batch_by_length([max(map(len, row)) for row in self.sequences], token_limit)

    def pad_rows(self, rows: list[int]) -> list[np.ndarray]:
        """Return the padded vectors of each sequence of `rows`, each followed by its mask."""
        tensors = []
        for matrices in zip(*(self.sequences[row] for row in rows), strict=True):
            lengths = np.array(list(map(len, matrices)))
            mask = np.arange(lengths.max()) < lengths[:, None]
            vectors = np.zeros((*mask.shape, matrices[0].shape[1]), np.float16)
            vectors[mask] = np.vstack(matrices)
            tensors += [vectors, mask]
        return tensors


def fit(inputs: Inputs, targets: np.ndarray, groups: np.ndarray, seed: int) -> Arrays:
    """Train with early stopping on a fold of `groups`, and return the best epoch's arrays."""
    folds = assign_groups_to_folds(groups, np.ones(len(groups)), _VALIDATION_FOLD_COUNT, seed)
    is_validation = folds == 0
    training, validation = (inputs[np.flatnonzero(m)] for m in (~is_validation, is_validation))
    training_targets, rng = targets[~is_validation].astype(np.float32), np.random.default_rng(seed)
    sample = training.sequences[:: 1 + len(training_targets) // _SCALING_SAMPLE_SIZE]
    scaling: Arrays = {}
    for index, matrices in enumerate(zip(*sample, strict=True)):
        vectors = np.vstack(matrices, dtype=np.float32)
        scaling[f"mean.{index}"] = vectors.mean(axis=0)
        scaling[f"spread.{index}"] = vectors.std(axis=0) + 1e-6
    batches = list(training.batch_rows(_TRAINING_BATCH_TOKENS))
    with tf.device("CPU"):
        network = _Network(training, seed)
        best_weights, min_loss, best_epoch = network.get_weights(), np.inf, -1
        for epoch in range(_MAX_EPOCHS):
            for rows in (batches[index] for index in rng.permutation(len(batches))):
                network.train_batch(training.pad_rows(rows), scaling, training_targets[rows])
            loss = np.mean((network.predict(validation, scaling) - targets[is_validation]) ** 2)
            if loss < min_loss:
                best_weights, min_loss, best_epoch = network.get_weights(), loss, epoch
            if epoch - best_epoch == _MAX_EPOCHS_WITHOUT_IMPROVEMENT:
                break
    return best_weights | scaling


def predict(inputs: Inputs, members: list[Arrays], subsets: list[np.ndarray]) -> list[np.ndarray]:
    """Return the predictions of each of `members` for its row indices in `subsets`."""
    with tf.device("CPU"):
        network, predictions = _Network(inputs, seed=0), []
        for arrays, rows in zip(members, subsets, strict=True):
            network.set_weights(arrays)
            predictions.append(network.predict(inputs[rows], arrays))
    return predictions


class _Network:
    """The Keras model, with one traced graph for all batch shapes and members."""

    def __init__(self, inputs: Inputs, seed: int) -> None:
        widths = [matrix.shape[1] for matrix in inputs.sequences[0]]
        self._scaling_names = [f"{k}.{i}" for i in range(len(widths)) for k in ("mean", "spread")]
        self._model = _build_keras_model(widths, seed)
        self._variables = self._model.trainable_variables
        self._optimiser = keras.optimizers.Adam(_LEARNING_RATE, clipnorm=1.0)
        self._optimiser.build(self._variables)
        batch, scaling, mask = [], [], tf.TensorSpec([None, None], tf.bool)
        for width in widths:
            batch += [tf.TensorSpec([None, None, width], tf.float16), mask]
            scaling += [tf.TensorSpec([width])] * 2
        self._forward_graph = tf.function(self._run_model, input_signature=[batch, scaling])
        self._training_graph = tf.function(
            self._apply_gradients, input_signature=[batch, scaling, tf.TensorSpec([None])]
        )

    def get_weights(self) -> Arrays:
        return {f"weight.{i}": variable.numpy() for i, variable in enumerate(self._variables)}

    def set_weights(self, arrays: Arrays) -> None:
        for index, variable in enumerate(self._variables):
            variable.assign(arrays[f"weight.{index}"])

    def train_batch(self, batch: list[np.ndarray], scaling: Arrays, targets: np.ndarray) -> None:
        self._training_graph(batch, [scaling[name] for name in self._scaling_names], targets)

    def predict(self, inputs: Inputs, scaling: Arrays) -> np.ndarray:
        predictions = np.zeros(len(inputs.sequences))
        arrays = [scaling[name] for name in self._scaling_names]
        for rows in inputs.batch_rows(_PREDICTION_BATCH_TOKENS):
            predictions[rows] = self._forward_graph(inputs.pad_rows(rows), arrays).numpy()
        return predictions

    def _run_model(self, batch: list[Any], scaling: list[Any], training: bool = False) -> Any:
        scaled = list(batch)
        for index in range(0, len(batch), 2):
            mean, std = scaling[index : index + 2]
            scaled[index] = (tf.cast(batch[index], tf.float32) - mean) / std
        return self._model(scaled, training=training)[:, 0]

    def _apply_gradients(self, batch: list[Any], scaling: list[Any], targets: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self._run_model(batch, scaling, True) - targets))
        self._optimiser.apply(tape.gradient(loss, self._variables), self._variables)


class _ReverseSequence(layers.Layer):  # type: ignore[name-defined]
    """A layer that reverses each sequence, keeping trailing padding out of the GRU state."""

    def compute_output_shape(self, shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        return shapes[0]

    def call(self, inputs: list[Any]) -> Any:
        vectors, mask = inputs
        return tf.reverse_sequence(vectors, tf.reduce_sum(tf.cast(mask, tf.int32), axis=1), 1)


def _build_keras_model(widths: list[int], seed: int) -> Any:
    seeds = count(int(np.random.default_rng(seed).integers(1 << 30)))

    def build_dense(size: int) -> Any:
        return layers.Dense(size, kernel_initializer=keras.initializers.GlorotUniform(next(seeds)))

    def build_gru() -> Any:
        return layers.GRU(
            _HIDDEN_SIZE,
            kernel_initializer=keras.initializers.GlorotUniform(next(seeds)),
            recurrent_initializer=keras.initializers.Orthogonal(seed=next(seeds)),
            return_sequences=True,
            use_cudnn=False,
            seed=0,
        )

    def build_dropout() -> Any:
        return layers.Dropout(_DROPOUT_RATE, seed=next(seeds))

    inputs, pooled = [], []
    for width in widths:
        vectors, mask = keras.Input((None, width)), keras.Input((None,), dtype="bool")
        # A GRU multiplies its input at each step, so the vectors are projected down first.
        projected = build_dropout()(build_dense(_PROJECTION_SIZE)(vectors))
        backward = _ReverseSequence()([build_gru()(_ReverseSequence()([projected, mask])), mask])
        states = ops.concatenate([build_gru()(projected), backward], axis=-1)
        attention = ops.softmax(ops.where(mask[..., None], build_dense(1)(states), -1e9), axis=1)
        inputs += [vectors, mask]
        pooled.append(ops.sum(states * attention, axis=1))
    features = build_dropout()(ops.concatenate(pooled, axis=-1))
    return keras.Model(inputs, build_dense(1)(features))
