import pickle
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nodeele.models.linear import LinearWeights
from support import build_examples, make_pairs_table


def test_text_scores_do_not_read_the_buffer_of_empty_vector_weights():
    features = build_examples(make_pairs_table(4)).features
    # A worker receives unpickled vectors, whose strides are nonzero although they have no columns.
    features = replace(features, vectors=pickle.loads(pickle.dumps(features.vectors)))
    # An empty result of arithmetic has a stride of 0 and an uninitialised buffer.
    empty_weights = as_strided(np.full(1, np.nan, np.float32), shape=(0,), strides=(0,))
    weights = LinearWeights.from_zeros(1)._replace(vectors=empty_weights)
    assert weights.score_texts(features).tolist() == [0] * 8
