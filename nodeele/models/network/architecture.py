"""The paper's network and the default network. Each maps a `Batch` to one logit per pair."""

from itertools import count
from typing import Any

import numpy as np

from nodeele.features.extraction import PADDING_ID, TAG_COUNT, WORD_BUCKET_COUNT
from nodeele.models.examples import RowLayout
from nodeele.models.linear import append_saturation_features
from nodeele.models.network.backend import keras, tf
from nodeele.models.network.batching import INPUT_NAMES, WINDOW_SIZE, Batch

layers, ops = keras.layers, keras.ops
type Tensor = Any

EMBEDDING_SIZE = 16
LSTM_SIZE = 16
HIDDEN_SIZE = 32
DROPOUT_RATE = 0.05


class WindowPool(layers.Layer):  # type: ignore[name-defined]
    """A pooling layer: the sum of a slot's LSTM states, divided by `window_count ** power`."""

    def __init__(self, power: float) -> None:
        super().__init__()
        self.power = power

    def compute_output_shape(self, shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        return None, shapes[0][-1]

    def call(self, inputs: list[Tensor]) -> Tensor:
        states, word_ids, window_slots = inputs
        is_word = ops.cast(ops.not_equal(word_ids, PADDING_ID), "float32")[..., None]
        window_sums = ops.sum(ops.concatenate([states * is_word, is_word], axis=-1), axis=1)
        slot_sums = tf.tensor_scatter_nd_add(
            tf.zeros_like(window_sums), window_slots[:, None], window_sums
        )
        return slot_sums[:, :-1] / ops.power(ops.maximum(slot_sums[:, -1:], 1.0), self.power)


class _NetworkBuilder:
    """Creates the inputs, and layers whose initialisers are all derived from one `seed`."""

    def __init__(self, layout: RowLayout, channel_count: int, slot_count: int, seed: int) -> None:
        self._seeds = count(int(np.random.default_rng(seed).integers(1 << 30)))
        specifications = (
            ((WINDOW_SIZE, channel_count), "int32"),
            ((), "int32"),
            ((slot_count,), "int32"),
            ((int(layout.is_in_matrix_h.sum()),), "float32"),
            ((int((~layout.is_in_matrix_h).sum()),), "float32"),
            ((), "float32"),
        )
        self.inputs = Batch._make(
            keras.Input(shape, dtype=dtype, name=name)
            for name, (shape, dtype) in zip(INPUT_NAMES, specifications, strict=True)
        )

    def create_embedding(self, name: str, row_count: int, limit: float) -> Any:
        initialiser = keras.initializers.RandomUniform(-limit, limit, next(self._seeds))
        return layers.Embedding(row_count, EMBEDDING_SIZE, initialiser, name=name)

    def create_lstm(self, name: str) -> Any:
        return layers.LSTM(
            LSTM_SIZE,
            kernel_initializer=keras.initializers.GlorotUniform(next(self._seeds)),
            recurrent_initializer=keras.initializers.Orthogonal(seed=next(self._seeds)),
            return_sequences=True,
            use_cudnn=False,
            # The dropout that it seeds is off, but a random seed would change the saved arrays.
            seed=0,
            name=name,
        )

    def create_dense(self, name: str, size: int, gain: float = 1.0, **options: Any) -> Any:
        initialiser = keras.initializers.VarianceScaling(gain**2, "fan_avg", seed=next(self._seeds))
        return layers.Dense(size, kernel_initializer=initialiser, name=name, **options)

    def create_dropout(self) -> Any:
        return layers.Dropout(DROPOUT_RATE, seed=next(self._seeds), name="dropout")

    def create_model(self, logits: Tensor) -> Any:
        return keras.Model(list(self.inputs), logits[:, 0] + self.inputs.logit_offsets)


def build_paper_network(layout: RowLayout, seed: int) -> Any:
    """Build the paper's Keras model for `layout`: merged embeddings, LSTMs and dense layers."""
    builder = _NetworkBuilder(layout, channel_count=3, slot_count=1, seed=seed)
    inputs, embedding = builder.inputs, builder.create_embedding("words", WORD_BUCKET_COUNT, 0.05)
    word_ids = [inputs.windows[..., channel] for channel in range(3)]
    vectors = [embedding(ids) for ids in word_ids]
    encodings = []
    for i, j in ((0, 1), (0, 2), (1, 2)):
        lstm = builder.create_lstm(f"lstm_{i}{j}")
        states = lstm(ops.concatenate([vectors[i], vectors[j]], axis=-1))
        pooled = WindowPool(power=1.0)([states, word_ids[i] + word_ids[j], inputs.window_slots])
        encodings.append(ops.take(pooled, inputs.pair_slots[:, 0], axis=0))
    hidden = builder.create_dense("hidden", HIDDEN_SIZE, activation="relu")
    dropout, output = builder.create_dropout(), builder.create_dense("output", 1)
    activations = dropout(hidden(ops.concatenate([*encodings, inputs.matrix_h], axis=-1)))
    return builder.create_model(output(ops.concatenate([activations, inputs.matrix_a], -1)))


def build_nodeele_network(layout: RowLayout, seed: int, with_lstm: bool = True) -> Any:
    """Build the default Keras model for `layout`, with the antisymmetric logit g(a, b) - g(b, a).

    One shared LSTM encodes each text, and the encodings are merged by pair afterwards. The layers
    `linear_h` and `linear_a` hold the frozen linear model, and the other layers fit its residuals.
    """
    builder = _NetworkBuilder(layout, channel_count=2, slot_count=3, seed=seed)
    inputs = builder.inputs
    encodings: list[Tensor] = [None] * 3
    if with_lstm:
        word_ids, tag_ids = inputs.windows[..., 0], inputs.windows[..., 1]
        # Word embeddings are initialised to 0, so that an unseen word has no effect.
        vectors = builder.create_embedding("words", WORD_BUCKET_COUNT, 0.0)(word_ids)
        vectors += builder.create_embedding("tags", TAG_COUNT, 0.1)(tag_ids)
        states = builder.create_lstm("lstm")(vectors)
        pooled = WindowPool(power=0.5)([states, word_ids, inputs.window_slots])
        encodings = [ops.take(pooled, inputs.pair_slots[:, index], axis=0) for index in range(3)]
    first, second, reference = encodings

    hidden = builder.create_dense("hidden", HIDDEN_SIZE, activation="relu")
    output = builder.create_dense("output", 1, gain=0.03, use_bias=False)
    linear_h, linear_a = (
        layers.Dense(1, use_bias=False, kernel_initializer="zeros", trainable=False, name=name)
        for name in ("linear_h", "linear_a")
    )

    def apply_hidden_layer(left: Tensor, right: Tensor, matrix_h: Tensor) -> Tensor:
        merged = [left - right, left * reference, right * reference] if with_lstm else []
        return hidden(ops.concatenate([*merged, matrix_h], axis=-1))

    swapped_h = inputs.matrix_h * layout.swap_signs[layout.is_in_matrix_h]
    # The output layer is linear, so the two orders can be subtracted before it.
    activations = apply_hidden_layer(first, second, inputs.matrix_h)
    activations -= apply_hidden_layer(second, first, swapped_h)
    # The frozen layers are antisymmetric already: their weights for the means are 0.
    linear_logits = linear_h(append_saturation_features(inputs.matrix_h, ops))
    linear_logits += linear_a(append_saturation_features(inputs.matrix_a, ops))
    return builder.create_model(output(builder.create_dropout()(activations)) + linear_logits)
