"""Text and language validation in `qe_score`, `qe_train` and `qe_evaluate`."""

import numpy as np
import pandas as pd
import pytest

from nodeele import InputError, InputWarning, qe_evaluate, qe_score, qe_train
from support import JUDGED_PATH

GREEK = pd.read_csv(JUDGED_PATH, sep="\t").drop_duplicates("source")
TABLE = GREEK[["source"]].assign(
    translation=GREEK["translation_a"], human_score=np.arange(len(GREEK))
)
TABLE["qe_x"] = TABLE["human_score"] % 7


def test_evaluation_report_starts_with_an_allowed_mismatch():
    assert qe_evaluate(TABLE, language_pair="en-el").to_dict()["input_warnings"] == []
    with pytest.raises(InputError, match="is in Greek"):
        qe_evaluate(TABLE, language_pair="en-de")
    report = qe_evaluate(TABLE, language_pair="en-de", allow_input_mismatch=True)
    assert str(report).startswith("Warning: ")
    assert "is in Greek" in report.to_dict()["input_warnings"][0]


def test_line_files_are_checked_once_under_their_file_names(write_file):
    source_path = write_file("\n".join(TABLE["source"]), "source.txt")
    output_path = write_file("\n".join(TABLE["translation"]), "engine.txt")
    options = {"logprobs": [[-1, -2]] * len(TABLE), "language_pair": "en-de"}
    with pytest.raises(InputError, match=r"engine.txt, line 1 .* is in Greek"):
        qe_score(source_path, [output_path], **options)
    with pytest.warns(InputWarning, match="engine.txt") as recorded:
        scored = qe_score(source_path, [output_path], allow_input_mismatch=True, **options)
    assert len(recorded) == 1 and scored["qe_tp"].eq(-1.5).all()


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_estimator_rejects_another_language_when_no_pair_is_given():
    estimator = qe_train(TABLE, language_pair="en-de", allow_input_mismatch=True)
    with pytest.raises(InputError, match=r"is in Greek.* no language pair is given"):
        qe_score(TABLE, estimator=estimator)
    scored = qe_score(TABLE, estimator=estimator, allow_input_mismatch=True)
    assert scored["qe_light"].notna().all()
