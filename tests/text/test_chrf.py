import fastchrf
import numpy as np
import pytest
from sacrebleu.metrics import CHRF

from nodeele.text.chrf import compute_chrf_statistics
from nodeele.text.sacrebleu_adapter import compute_chrf_score

ALPHABETS = {
    "two letters": "ab ",
    "Greek and punctuation": "αβγδεζ «»·.,😀 ",
    # With this alphabet size, a 6-gram does not fit in one integer.
    "Chinese": "".join(map(chr, range(0x4E00, 0x7000))) + " " * 500,
}


def generate_similar_pairs(alphabet, pair_count=300):
    rng, letters = np.random.default_rng(0), np.array(list(alphabet))
    for length in [0, 1, 2, 20_000, *rng.integers(0, 80, pair_count)]:
        reference = rng.choice(letters, length)
        translation = np.where(rng.random(length) < 0.2, rng.choice(letters, length), reference)
        translation = translation[rng.integers(0, 4) :]
        pair = [" ".join("".join(text).split()) for text in (translation, reference)]
        yield tuple(rng.permutation(pair).tolist())


@pytest.mark.parametrize("alphabet", ALPHABETS.values(), ids=ALPHABETS)
@pytest.mark.parametrize(("order", "include_spaces"), [(6, False), (10, True), (2, False)])
def test_chrf_matches_sacrebleu_statistics_and_fastchrf_scores(alphabet, order, include_spaces):
    pairs = list(generate_similar_pairs(alphabet))
    translations, references = zip(*pairs, strict=True)
    statistics = compute_chrf_statistics(pairs, order, include_spaces)
    scorer = CHRF(char_order=order, whitespace=include_spaces)
    assert statistics == scorer._extract_corpus_statistics(translations, [references])
    expected = fastchrf.pairwise_chrf(
        [[t] for t in translations], [[r] for r in references], order, 3, not include_spaces
    )
    scores = [compute_chrf_score(counts, order, 3) for counts in statistics]
    assert scores == pytest.approx(np.ravel(expected))


def test_chrf_statistics_are_empty_for_empty_input():
    assert compute_chrf_statistics([]) == []
