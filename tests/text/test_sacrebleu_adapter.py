import numpy as np
import sacrebleu

from nodeele.text.normalisation import normalise_text
from nodeele.text.sacrebleu_adapter import _tokenise_for_bleu


def test_per_word_13a_tokenisation_matches_per_line_tokenisation():
    rng, tokenise_line = np.random.default_rng(0), sacrebleu.BLEU().tokenizer
    pieces = [*"a1.,-&;'/( ", " ", "&amp;", "&quot;", "<skipped>", "é", "3.5", "²"]
    for _ in range(600):
        text = normalise_text("".join(rng.choice(pieces, 25)))
        assert _tokenise_for_bleu(text, "13a").split() == tokenise_line(text).split()
