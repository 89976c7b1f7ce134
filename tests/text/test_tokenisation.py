import pytest
import Stemmer

from nodeele.text.tokenisation import WordStemmer, tokenise_text, tokenise_with_offsets


def test_stemmer_returns_word_if_snowball_stem_is_empty():
    words = [w for w in ("όντας", "ίδια", "έως", "ιστό") if not Stemmer.Stemmer("el").stemWord(w)]
    assert words
    assert [WordStemmer("el").stem(word) for word in words] == words


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("«Όχι», είπε· 2,5 mg.", "« Όχι » , είπε · 2,5 mg ."),
        ("通过EZH2研究基因。", "通过 EZH2 研究 基因 。"),
        ("家賃を支払う", "家賃 を 支払う"),
        ("ต้องชำระค่าเช่า", "ต้อง ชำระ ค่า เช่า"),
        ("किराया देता है।", "किराया देता है ।"),
    ],
)
def test_tokeniser_splits_words_and_reports_offsets(text, tokens):
    assert tokenise_text(text) == tokens.split()
    _, starts, ends = tokenise_with_offsets(text)
    assert [text[start:end] for start, end in zip(starts, ends, strict=True)] == tokens.split()
