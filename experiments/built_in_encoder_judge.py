"""Rebuild the encoder judge that ships in the package, from the Apache-2.0 sets alone.

    NODEELE_DATA=DIR python experiments/built_in_encoder_judge.py

It is a ridge logistic regression over the plain built-in judge's features, the encoder's, and the
encoder's vector of each translation. To that it adds the direction in which the vectors of
TED's human translations lie from those of the machines'.
"""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from training_pool import HUMAN_LABELLED_CORPORA, TrainingPool

from nodeele.corpus.pairing import index_translations
from nodeele.features import similarity
from nodeele.features.encoder import DEFAULT_ENCODER, ENCODER_FEATURES
from nodeele.features.encoder.extraction import extract_encoder_features
from nodeele.models import storage
from nodeele.models.baselines import compute_alternating_signs
from nodeele.models.examples import RowLayout, Scaler
from nodeele.models.linear import LinearWeights
from nodeele.progress import ignore_progress

# Sums of distances grow with a segment's length, and do not carry over to other corpora.
SCALE_FREE = [name for name in ENCODER_FEATURES if "_nothing_" not in name]
LAYOUT = RowLayout((*(name for group in similarity.GROUPS for name in group.features), *SCALE_FREE))
CORPUS_WEIGHTS = {"bio-mqm": 0.5, "ted-mqm": 1.0}
L2_STRENGTH = 0.05
# A vector is scaled by this beside the features, which sets how freely its weights move.
VECTOR_SCALE = 54
# The spread of the human direction's margins on TED, over that of the regression's.
HUMAN_DIRECTION_WEIGHT = 0.25


def compute_human_direction(pool: TrainingPool) -> np.ndarray:
    segments, _ = index_translations(pool.corpus.pairs[pool.select_corpora("ted-mqm")])
    references = [replace(segment, translations=segment.references) for segment in segments]
    machine, human = (
        extract_encoder_features(batch, DEFAULT_ENCODER, ignore_progress)[1]
        for batch in (segments, references)
    )
    differences = (
        np.repeat(human, [len(segment.translations) for segment in segments], axis=0) - machine
    )
    return np.mean(
        differences / (np.linalg.norm(differences, axis=1, keepdims=True) + 1e-6), axis=0
    )


def main() -> None:
    pool = TrainingPool.from_corpora(
        list(HUMAN_LABELLED_CORPORA), list(LAYOUT.feature_names), DEFAULT_ENCODER
    )
    scaler = Scaler.fit(LAYOUT, pool.examples)
    rows, vectors, width = (
        scaler.scale_examples(pool.examples),
        pool.examples.features.vectors,
        LAYOUT.difference_count,
    )
    differences = vectors[rows.translation_indices[:, 0]] - vectors[rows.translation_indices[:, 1]]
    values = np.hstack([rows.values[:, :width], VECTOR_SCALE * differences])
    signs, target = compute_alternating_signs(rows)
    model = LogisticRegression(C=1 / L2_STRENGTH, fit_intercept=False, tol=1e-6, max_iter=1000)
    fitted = model.fit(
        values * signs[:, None], target, pool.compute_sample_weights(CORPUS_WEIGHTS)
    ).coef_[0]

    direction, ted = compute_human_direction(pool), pool.select_corpora("ted-mqm")
    direction *= (
        HUMAN_DIRECTION_WEIGHT * np.std(values[ted] @ fitted) / np.std(differences[ted] @ direction)
    )
    weights = LinearWeights.from_zeros(width, len(direction))
    weights.features[:width] = fitted[:width]
    weights.vectors[:] = VECTOR_SCALE * fitted[width:] + direction
    pool.save_judge(scaler, weights, None, storage.BUILT_IN_ENCODER_DIRECTORY)


if __name__ == "__main__":
    main()
