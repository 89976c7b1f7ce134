import json

import numpy as np
import pandas as pd
import pytest

from nodeele import InputError, InputWarning, qe_evaluate, qe_score, qe_train
from support import sample_words

ROW_COUNT, SHIFT_INDEX = 200, 100


def build_table(seed=0):
    """Return translations of varied length, with a noisy number of log-probabilities each."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(ROW_COUNT):
        word_count = int(rng.integers(4, 30))
        tokens = []
        for word in sample_words(rng, word_count):
            tokens += [f"{word[:2]}@@", word[2:]] if rng.random() < 0.3 and word[2:] else [word]
        rows.append(
            {
                "source": " ".join(sample_words(rng, word_count)),
                "translation": " ".join(tokens).replace("@@ ", ""),
                "human_score": rng.random(),
                "tokens": " ".join(tokens),
                "logprobs": " ".join(f"{-value:.3f}" for value in rng.random(len(tokens) + 1)),
            }
        )
    return pd.DataFrame(rows)


TABLE = build_table()
TEXTS = TABLE.drop(columns=["tokens", "logprobs"])
FORMATTERS = {
    "numbers": lambda row: row.logprobs,
    "marian": lambda row: f"{row.translation} ||| WordScores= {row.logprobs}",
    "marian scorer": lambda row: f"-1.0 ||| WordScores= {row.logprobs}",
    "fairseq": lambda row: f"P-{row.Index}\t{row.logprobs}",
    "ctranslate2": lambda row: f"-1 ||| {row.tokens} ||| {row.logprobs}",
    "ctranslate2 with language tag": lambda row: f"-1 ||| __el__ {row.tokens} ||| {row.logprobs}",
    "json": lambda row: json.dumps({"log_probs": list(map(float, row.logprobs.split()))}),
}


def shift_rows(table, offset=1, start=SHIFT_INDEX, end=ROW_COUNT):
    order = np.arange(len(table))
    order[start:end] = np.roll(order[start:end], -offset)
    return table.iloc[order].reset_index(drop=True)


def write_log(write_file, table, format_name="numbers"):
    return write_file("\n".join(map(FORMATTERS[format_name], table.itertuples())), "engine.log")


@pytest.mark.filterwarnings("ignore:Translations that differ")
@pytest.mark.parametrize("format_name", FORMATTERS)
def test_half_shifted_file_is_rejected_in_every_format(write_file, format_name):
    aligned = qe_score(TEXTS, logprobs=write_log(write_file, TABLE, format_name), log_base="e")
    assert aligned["qe_tp"].equals(qe_score(TABLE)["qe_tp"])
    shifted_log = write_log(write_file, shift_rows(TABLE), format_name)
    with pytest.raises(InputError, match=r"engine.log, line (99|10[0-3])\b.* in the table's order"):
        qe_score(TEXTS, logprobs=shifted_log, log_base="e")


@pytest.mark.parametrize(
    ("log_table", "expected_message"),
    [
        (shift_rows(TABLE, start=0), r"line [1-3]\b.* 1 segment later"),
        (shift_rows(TABLE, -3), r"line 10\d\b.* 3 segments earlier"),
        (shift_rows(TABLE, start=50, end=75), r"line (49|5[0-3])\b.*: for 2\d segments"),
        (shift_rows(TABLE, 40), "do not correlate with the lengths"),
        (TABLE.sample(frac=1, random_state=0), "do not correlate with the lengths"),
        (build_table(seed=1), "do not correlate with the lengths"),
    ],
)
def test_misalignment_error_names_the_line_and_offset(write_file, log_table, expected_message):
    with pytest.raises(InputError, match=expected_message):
        qe_score(TEXTS, logprobs=write_log(write_file, log_table))


def test_isolated_mismatches_and_blank_lines_are_accepted(write_file):
    log_table = shift_rows(TABLE, end=SHIFT_INDEX + 2)
    log_table.loc[5::20, "logprobs"] = ""
    with pytest.warns(InputWarning, match="no scores: 10"):
        scored = qe_score(TEXTS, logprobs=write_log(write_file, log_table))
    assert scored["qe_tp"].count() == ROW_COUNT - 10


@pytest.mark.parametrize("shifted_columns", [["logprobs"], ["tokens", "logprobs"]])
@pytest.mark.parametrize("command", ["score", "train"])
def test_shifted_column_is_rejected(run_cli, write_file, tmp_path, command, shifted_columns):
    table_path = write_file(TABLE.assign(**shift_rows(TABLE)[shifted_columns]))
    status, _, stderr = run_cli("qe", command, table_path, "-o", tmp_path / "output")
    assert status == 2 and not (tmp_path / "output").exists()
    assert (
        f"{table_path}, line 102, column logprobs" in stderr
        and "deleted or inserted cell" in stderr
    )


def test_shifted_column_is_rejected_for_one_side_and_among_interleaved_systems():
    shifted = TABLE[["translation"]].assign(logprobs=shift_rows(TABLE)["logprobs"])
    aligned = TABLE[["translation", "logprobs"]]
    pairs = pd.concat([TABLE["source"], aligned.add_suffix("_a"), shifted.add_suffix("_b")], axis=1)
    with pytest.raises(InputError, match="column logprobs_b"):
        qe_score(pairs)
    systems = pd.concat(TEXTS.assign(system=name, logprobs=TABLE["logprobs"]) for name in "xyz")
    systems = systems.sort_index(kind="stable").reset_index(drop=True)
    assert qe_score(systems)["qe_tp"].count() == 3 * ROW_COUNT
    with pytest.raises(InputError, match="are misaligned"):
        qe_score(systems.assign(logprobs=systems["logprobs"].shift(1)))


def test_file_of_another_system_is_rejected(write_file):
    other_system = TABLE.assign(system="y", translation=TABLE["translation"] + " και")
    table = pd.concat([TABLE.assign(system="x"), other_system])[[*TEXTS, "system"]]
    with pytest.raises(InputError, match="line 1 contains another system's translation"):
        qe_score(table, logprobs={"y": write_log(write_file, TABLE, "marian")})
    with pytest.raises(InputError, match="200 of 200 translations do not match their text"):
        qe_score(TEXTS, logprobs=write_log(write_file, build_table(seed=1), "marian"))


def test_allowed_mismatch_is_the_first_warning():
    table = TEXTS.assign(logprobs=shift_rows(TABLE)["logprobs"])
    table.loc[0, "logprobs"] = ""
    for function in (qe_score, qe_train):
        with pytest.warns(InputWarning) as recorded:
            function(table, allow_input_mismatch=True)
        assert "are misaligned" in str(recorded[0].message)


@pytest.mark.filterwarnings("error::nodeele.InputWarning")
@pytest.mark.parametrize("tokens", [["<0xCE>", "<0xBD>", "αι"], ["ĠÎ½", "Î±Î¹"]])
def test_byte_tokens_match_their_text(write_file, tokens):
    log = write_file(json.dumps({"tokens": tokens, "log_probs": [-1] * len(tokens)}), "engine.log")
    table = pd.DataFrame({"source": ["yes"], "translation": ["ναι"]})
    assert qe_score(table, logprobs=log)["qe_tp"].item() == -1


@pytest.mark.filterwarnings("error::nodeele.InputWarning")
def test_decomposed_accents_match_their_text(write_file):
    table = pd.DataFrame({"source": ["nice"], "translation": ["schön"]})
    log = write_file("scho\u0308n ||| WordScores= -1 -1", "engine.log")
    assert qe_score(table, logprobs=log)["qe_tp"].item() == -1


def test_count_error_names_the_blank_line(write_file):
    with pytest.raises(InputError, match=r"has 3 segments.*log, segment 2 has no values"):
        qe_score(TEXTS[:2], logprobs=write_file("-1 -2\n\n-1 -2", "engine.log"))


@pytest.mark.filterwarnings("error::nodeele.InputWarning")
@pytest.mark.parametrize("pair", ["si-en", "et-en", "en-de", "en-zh"])
@pytest.mark.parametrize("split", ["train", "dev", "test20"])
def test_mlqe_log_is_accepted_unless_shifted(mlqe_directory, write_file, pair, split):
    file_id = f"{split}.{pair.replace('-', '')}"
    table = mlqe_directory / pair / f"{file_id}.df.short.tsv"
    log = mlqe_directory / pair / "word-probas" / f"word_probas.{file_id}"
    assert qe_evaluate(qe_score(table, logprobs=log)).to_frame()["r"][0] > 0
    lines = log.read_text().splitlines()
    shifted_log = write_file("\n".join([*lines[:499], *lines[500:], lines[499]]), "shifted.log")
    with pytest.raises(InputError, match=r"shifted.log, line (49|50)\d\b"):
        qe_score(table, logprobs=shifted_log)
