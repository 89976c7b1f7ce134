"""The OpenAI-style log format: reasoning, truncation and byte-level tokens."""

import json

import numpy as np
import pandas as pd
import pytest

from nodeele import InputError, InputWarning, qe_score

pytestmark = pytest.mark.filterwarnings("error::nodeele.InputWarning")
ANSWER = [("Bis", -0.2), (" morgen", -0.4)]
THINKING = [("<think>", 0), (" Bis", -3), (" morgen", -3), ("?", -3), ("</think>", 0)]


def build_records(tokens):
    return [{"token": token, "logprob": logprob} for token, logprob in tokens]


def build_chat(tokens, content, finish_reason="stop", **message):
    choice = {"finish_reason": finish_reason, "message": {"content": content, **message}}
    return {"choices": [choice | {"logprobs": {"content": build_records(tokens)}}]}


def build_completion(tokens, text):
    texts, logprobs = zip(*tokens, strict=True)
    return {"choices": [{"text": text, "logprobs": {"tokens": texts, "token_logprobs": logprobs}}]}


def build_response(token_records, text, status="completed"):
    reasoning = {
        "type": "reasoning",
        "content": [{"text": "?", "logprobs": build_records(THINKING)}],
    }
    message = {"type": "message", "content": [{"text": text, "logprobs": token_records}]}
    return {"status": status, "output": [reasoning, message]}


def score_records(write_file, records, translations=None):
    log = write_file("\n".join(map(json.dumps, records)), "responses.jsonl")
    table = translations and pd.DataFrame({"source": "Bye", "translation": translations})
    return qe_score(table, logprobs=log, tokens=True)


@pytest.mark.parametrize(
    "record",
    [
        build_chat([*THINKING, *ANSWER, ("<|im_end|>", 0)], "Bis morgen", reasoning_content="?"),
        build_chat([*THINKING, ("\n\n", 0), *ANSWER], "<think> Bis morgen?</think>\n\nBis morgen"),
        build_chat([*THINKING[1:4], ("</", 0), ("think", 0), (">\n", 0), *ANSWER], "\nBis morgen"),
        build_chat([("<unknown_marker>", -1), ("Bis", -3), *ANSWER], "Bis morgen"),
        build_chat(
            [
                *((token, -2) for token in ("<|channel|>", "analysis", "<|message|>", "Hm")),
                *((token, 0) for token in ("<|end|>", "<|channel|>", "final", "<|message|>")),
                *ANSWER,
                ("<|return|>", 0),
            ],
            "Bis morgen",
        ),
        build_completion([*THINKING, *ANSWER], "<think> Bis morgen?</think>Bis morgen"),
        build_response(build_records(ANSWER), "Bis morgen"),
        {
            "tokens": ["<think>", "x", "</think>", "Bis", "Ġmorgen"],
            "log_probs": [0, -3, 0, -0.2, -0.4],
        },
    ],
)
def test_reasoning_and_end_of_turn_tokens_are_not_scored(write_file, record):
    (row,) = score_records(write_file, [record], ["Bis morgen"]).itertuples()
    assert (row.qe_tp, row.qe_sent_std, row.spans) == (
        pytest.approx(-0.3),
        pytest.approx(0.1),
        "0-3 4-10",
    )


@pytest.mark.parametrize(
    ("record", "expected_tp"),
    [
        (build_chat(ANSWER, "Bis morgen", "length"), -0.3),
        (build_chat(ANSWER, "Bis morgen", "content_filter"), -0.3),
        (build_response(build_records(ANSWER), "Bis morgen", "incomplete"), -0.3),
        (build_chat(THINKING[:3], "<think> Bis morgen", "length"), np.nan),
        (build_chat(THINKING[1:3], None, "length", reasoning_content=" Bis morgen"), np.nan),
    ],
)
def test_truncated_response_emits_a_warning(write_file, record, expected_tp):
    with pytest.warns(InputWarning) as recorded:
        scored = score_records(write_file, [build_chat(ANSWER, "Bis morgen"), record])
    assert "cut off" in str(recorded[0].message) and "jsonl, line 2" in str(recorded[0].message)
    assert scored["qe_tp"].tolist() == pytest.approx([-0.3, expected_tp], nan_ok=True)


def test_error_for_log_of_only_truncated_reasoning_names_the_cause(write_file):
    with pytest.raises(InputError, match="cut off"):
        score_records(write_file, [build_chat(THINKING[:3], None, "length")])


@pytest.mark.parametrize("pieces", [("\\xe9\\x9b", "\\xa8"), ("\ufffd", "\ufffd"), ("", "")])
def test_character_split_across_tokens_is_decoded(write_file, pieces):
    token_records = build_records([("下", -1), (pieces[0], -2), (pieces[1], -3)])
    for record, byte_list in zip(token_records, ["下".encode(), b"\xe9\x9b", b"\xa8"], strict=True):
        record["bytes"] = list(byte_list)
    completion = build_completion([("下", -1), ("bytes:\\xe9\\x9b", -2), ("bytes:\\xa8", -3)], "")
    scored = score_records(
        write_file, [build_response(token_records, ""), completion], ["下雨"] * 2
    )
    assert scored[["qe_tp", "tokens"]].to_numpy().tolist() == [[-2, "下 ▁ 雨"]] * 2


@pytest.mark.parametrize(
    "log",
    [
        "Ja ||| WordScores= -1 -3\n ||| WordScores= -0.1",
        "H-0\t-2\tJa\nP-0\t-1 -3\nH-1\t-0.1\t\nP-1\t-0.1",
        "-2 ||| Ja </s> ||| -1 -3\n-0.1 ||| </s> ||| -0.1",
        '{"log_probs": [-1, -3]}\n{"tokens": ["</s>"], "log_probs": [-0.1]}',
        '{"log_probs": [-1, -3]}\n' + json.dumps(build_chat([("<|im_end|>", -0.1)], "")),
    ],
)
def test_empty_translation_in_a_log_scores_nan(write_file, log):
    with pytest.warns(InputWarning, match="no scores: 1"):
        scored = qe_score(logprobs=write_file(log, "engine.log"), log_base="e")
    np.testing.assert_equal(scored[["qe_tp", "qe_sent_std"]].to_numpy(), [[-2, 1], [np.nan] * 2])


def test_empty_translation_in_a_table_scores_nan():
    table = pd.DataFrame({"source": ["Yes", "No"], "translation": ["Ja", ""]})
    logprobs = [[-1, -3], [-0.1]]
    for arguments in (
        {"table": table, "logprobs": logprobs},
        {"table": table.assign(logprobs=logprobs)},
    ):
        with pytest.warns(InputWarning, match="no scores: 1"):
            np.testing.assert_equal(qe_score(**arguments)["qe_sent_std"].tolist(), [1, np.nan])
