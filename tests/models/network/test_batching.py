import numpy as np
import pytest

from nodeele.features.extraction import PADDING_ID
from nodeele.models.network.batching import WINDOW_SIZE, BatchPacker, PaperBatchPacker
from nodeele.models.training import TrainingSet
from support import FEATURES, build_examples, make_pairs_table, make_scored_table


@pytest.mark.parametrize("word_count", [0, 30, 31, 32, 61, 62, 500])
def test_windows_cover_every_token_and_bigram(word_count):
    text = " ".join(f"w{index}" for index in range(word_count))
    examples = build_examples(make_pairs_table(1).assign(translation_a=text))
    training_set, features = TrainingSet(examples, FEATURES, False, 0), examples.features
    text_index = features.pairs[0, 0]
    side_index = training_set.rows.translation_indices[0].tolist().index(text_index)
    batch = BatchPacker(features, training_set.layout).pack_batch(training_set.rows)
    windows = batch.windows[batch.window_slots == batch.pair_slots[0, side_index], :, 0]
    assert windows.shape[1] == WINDOW_SIZE
    assert (windows[1:, :2] == windows[:-1, -2:]).all()
    word_ids = np.concatenate([windows[0, :2], windows[:, 2:].ravel()])
    expected = features.token_ids[text_index][:, 0]
    assert word_ids[word_ids != PADDING_ID].tolist() == expected.tolist()


@pytest.mark.parametrize("packer_type", [BatchPacker, PaperBatchPacker])
def test_batches_partition_the_pairs_within_capacity(packer_type):
    training_set = TrainingSet(build_examples(make_scored_table(120, 6)), FEATURES, False, 0)
    packer, rows = packer_type(training_set.features, training_set.layout), training_set.rows
    batches = list(packer.plan_batches(rows, np.random.default_rng(0)))
    assert sorted(np.concatenate(batches)) == list(range(120 * 15))
    window_counts = [len(packer.pack_batch(rows[indices]).windows) for indices in batches]
    assert max(window_counts) <= packer.capacity.window_count
    if packer_type is BatchPacker:
        assert sum(window_counts) == len(training_set.features.token_ids)
