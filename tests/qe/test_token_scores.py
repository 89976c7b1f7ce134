import pandas as pd
import pytest

from nodeele import qe_score
from nodeele.qe.token_scores import find_token_offsets


@pytest.mark.parametrize(
    ("tokens", "text", "expected"),
    [
        ("▁Der ▁ er nennt . </s>", "Der ernennt.", ["Der", "", "er", "nennt", ".", ""]),
        ("Sult@@ an &quot; x @-@ y", 'Sultan "x-y', ["Sult", "an", '"', "x", "-", "y"]),
        ("▁in ▁ <unk> ▁heute", "in 東京 heute", ["in", "", "東京", "heute"]),
        ("▁fi ne ... ▁so", "ﬁne… so", ["ﬁ", "ne", "…", "so"]),
    ],
)
def test_token_offsets_cover_the_matching_characters(tokens, text, expected):
    assert [text[start:end] for start, end in find_token_offsets(tokens.split(), text)] == expected


def test_reasoning_in_token_columns_is_not_scored():
    row = {"source": "Bye", "translation": "Bis morgen", "logprobs": "0 -3 0 -0.2 -0.4"}
    table = pd.DataFrame([row | {"tokens": "<think> ▁hm </think> Bis ▁morgen"}])
    assert qe_score(table)["qe_tp"].item() == pytest.approx(-0.3)
