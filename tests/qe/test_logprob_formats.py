import json
import math

import numpy as np
import pandas as pd
import pytest

from nodeele import InputError, InputWarning, qe_score
from nodeele.qe import logprob_formats

# The means are -2 and -0.5, and the standard deviations 1 and 0.
VALUES, TEXTS = [[-1.0, -3.0], [-0.5, -0.5, -0.5]], ["Ja", "Guten Tag"]
EXPECTED = [[-2, 1], [-0.5, 0]]


def format_logprobs(values, base=math.e, separator=" "):
    return separator.join(f"{value / math.log(base):.6f}" for value in values)


def format_fairseq(base=2, has_detokenised_lines=True, numbers=(1, 0)):
    lines = ["2024-01-01 | INFO | fairseq_cli.generate | loading model(s) from best.pt"]
    for number in numbers:
        text = TEXTS[number % 2]
        lines += [f"S-{number}\tsource", f"T-{number}\treference", f"H-{number}\t-0.7\t{text}"]
        lines += [f"D-{number}\t-0.7\t{text}"] * has_detokenised_lines
        lines.append(f"P-{number}\t{format_logprobs(VALUES[number % 2], base)}")
    return "\n".join([*lines, "Generate test with beam=5: BLEU4 = 20.1"])


def build_chat(values):
    content = [{"token": " x", "logprob": value, "top_logprobs": []} for value in values]
    return {"choices": [{"logprobs": {"content": content}}]}


def format_lines(format_line):
    lines = [format_line(values, text) for values, text in zip(VALUES, TEXTS, strict=True)]
    return "".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines)


def format_batch_line(number, name="r-{}"):
    return json.dumps(
        {"custom_id": name.format(number + 9), "response": {"body": build_chat(VALUES[number])}}
    )


FILES = {
    "numbers": format_lines(lambda values, _: format_logprobs(values)),
    "windows": "\ufeff-1 -3 \r\n-0.5\t-0.5\t-5e-1\r\n\r\n",
    "lists": format_lines(lambda values, _: str(values)),
    "decimal commas": "\u22121,0 \u22123,0\n-0,5;-0,5;-0,5",
    "fairseq": format_fairseq(),
    "fairseq n-best": format_fairseq() + "\nH-0\t-9\tNein\nD-0\t-9\tNein\nP-0\t-9 -9",
    "marian": format_lines(
        lambda values, text: f"{text} ||| WordScores= {format_logprobs(values)}"
    ),
    "marian aligned": format_lines(
        lambda v, text: f"{text} ||| 0-0 1-1 ||| WordScores= {format_logprobs(v)}"
    ),
    "marian scorer": format_lines(
        lambda values, _: f"-4.0 ||| WordScores= {format_logprobs(values)}"
    ),
    "marian n-best": "".join(
        f"{n} ||| {TEXTS[n]} ||| WordScores= {format_logprobs(values)} ||| F0= -4 ||| -4\n"
        for n, values in [(0, VALUES[0]), (0, [-9, -9]), (1, VALUES[1])]
    ),
    "ctranslate2": format_lines(
        lambda v, text: {"tokens": [*text.split(), "</s>"], "log_probs": v}
    ),
    "ctranslate2 file": format_lines(
        lambda values, text: f"-2 ||| {text} </s> ||| {format_logprobs(values)}"
    ),
    "openai": format_lines(lambda values, _: build_chat(values)),
    "openai completions": format_lines(
        lambda v, _: {"choices": [{"logprobs": {"token_logprobs": v, "tokens": ["x"] * len(v)}}]}
    ),
    "openai responses": format_lines(
        lambda v, _: {
            "output": [
                {"content": [{"logprobs": build_chat(v)["choices"][0]["logprobs"]["content"]}]}
            ]
        }
    ),
    "json array": json.dumps(list(map(build_chat, VALUES)), indent=2),
    "openai batch with versions": "".join(format_batch_line(n, "seg{}-v1") + "\n" for n in (1, 0)),
    "openai batch": f"{format_batch_line(1)}\n{format_batch_line(0)}\n",
}


def compute_scores(path, **options):
    return qe_score(logprobs=path, **options)[["qe_tp", "qe_sent_std"]].to_numpy()


@pytest.mark.parametrize("name", FILES)
def test_every_format_yields_the_same_scores(write_file, name):
    np.testing.assert_allclose(compute_scores(write_file(FILES[name], "log")), EXPECTED, atol=1e-5)


def test_log_base_is_required_if_ambiguous_and_rejected_if_contradicted(write_file):
    for base, name in [(2, "2"), (math.e, "e")]:
        path = write_file(format_fairseq(base, has_detokenised_lines=False), "log")
        with pytest.raises(InputError, match="log_base=2 or log_base='e'"):
            compute_scores(path)
        np.testing.assert_allclose(compute_scores(path, log_base=name), EXPECTED, atol=1e-5)
    path = write_file(format_lines(lambda values, _: format_logprobs(values, 10)), "log")
    np.testing.assert_allclose(compute_scores(path, log_base=10), EXPECTED, atol=1e-5)
    with pytest.raises(InputError, match="have base 2"):
        compute_scores(write_file(format_fairseq(), "log"), log_base="e")


@pytest.mark.parametrize(("last", "substitute"), [(-0.1, -np.log(21)), (-7, -7)])
def test_sentinel_token_lowers_tp(write_file, last, substitute):
    with pytest.warns(InputWarning, match="-9999"):
        actual = compute_scores(write_file(json.dumps(build_chat([-1, -9999.0, last])), "log"))
    expected = [-1, substitute, last]
    np.testing.assert_allclose(actual, [[np.mean(expected), np.std(expected)]], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "blank_line"),
    [
        *((name, "") for name in ("numbers", "marian", "ctranslate2", "ctranslate2 file")),
        ("openai", '{"choices": [{"logprobs": null}]}'),
        ("openai", '{"error": {"message": "overloaded"}}'),
    ],
)
def test_segment_without_values_keeps_its_index(write_file, name, blank_line):
    with pytest.warns(InputWarning, match="no scores: 1"):
        actual = compute_scores(
            write_file(FILES[name].replace("\n", f"\n{blank_line}\n", 1), "log")
        )
    np.testing.assert_allclose(actual, [EXPECTED[0], [np.nan] * 2, EXPECTED[1]], atol=1e-5)


def test_batch_keeps_custom_ids_and_failed_requests(write_file):
    failed = json.dumps({"custom_id": "r-11", "response": None, "error": {}})
    with pytest.warns(InputWarning, match="no scores: 1"):
        actual = qe_score(logprobs=write_file(f"{failed}\n{FILES['openai batch']}", "log"))
    assert actual["seg_id"].tolist() == ["r-9", "r-10", "r-11"]


def test_logprobs_are_accepted_as_lists_and_array_cells(write_file):
    table = pd.DataFrame({"source": ["Yes", "Hello"], "translation": TEXTS})
    arrays = table.assign(logprobs=VALUES, tokens=[["Ja"], ["Guten", " Tag"]])
    as_lines = write_file(arrays.to_json(orient="records", lines=True), "table.jsonl")
    for actual in (qe_score(table, logprobs=VALUES), qe_score(arrays), qe_score(as_lines)):
        assert actual[["qe_tp", "qe_sent_std"]].to_numpy().tolist() == EXPECTED
    assert qe_score(as_lines, tokens=True)["spans"][1] == "0-5 6-9 9-9"
    for cells, message in [("-1 -9999.0", "has no value"), ("-12.1", "sentence-level scores")]:
        with pytest.raises(InputError, match=message):
            qe_score(pd.concat([table] * 2).assign(logprobs=cells))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("-1 -2\n0.9 0.4\n", "line 2: 0.9 is an invalid"),
        ("-1 nan\n", "nan is an invalid"),
        ("-1 -inf\n", "-inf is an invalid"),
        ("Guten Tag\n", "not a list of log-probabilities"),
        ("-1\n-2\n-3\n", "sentence-level scores"),
        ("\n\n", "is empty"),
        (format_fairseq(numbers=(0, 2)), "lacks the segments numbered 1"),
        (format_fairseq(numbers=(0, 1, 0)), "occurs twice"),
        ("H-0\t-1\tJa\nD-0\t-1\tJa\n", "no log-probabilities of tokens"),
        ("Ja ||| WordScores= -1 -1\nNein\n", "line 2 has no WordScores="),
        ("-2 ||| Ja\n", "with_tokens_score"),
        ('{"choices": [{"logprobs": null}]}', "no log-probabilities of tokens"),
        (
            f"{format_batch_line(0, 'a{}')}\n{format_batch_line(1, 'b{}')}",
            "do not number the segments",
        ),
        (f"{format_batch_line(0)}\n{format_batch_line(0)}", "must be unique"),
        (
            f"{format_batch_line(0)}\n{format_batch_line(1, 'r-{}0')}",
            "no response between r-9 and r-100",
        ),
        ('{"log_probs": [[-1], [-2]]}', "line 1 contains no log-probabilities"),
        ('{"log_probs": [-1, null]}', "nan is an invalid"),
        ('{"log_probs": [-1]}\n{"log_pr', "line 2 is not valid JSON"),
    ],
)
def test_malformed_log_is_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        compute_scores(write_file(content, "log"))


def test_warning_is_attributed_to_the_caller():
    with pytest.warns(InputWarning, match="no scores: 1") as recorded:
        qe_score(logprobs=[[], [-1, -2]])
    assert recorded[0].filename == __file__


def test_new_format_needs_one_function_and_one_table_row(write_file, monkeypatch):
    def parse_costs(file):
        for location, line in file.lines:
            yield logprob_formats.LogEntry(-np.array(line.split()[1:], float), location)

    row = logprob_formats.LogprobFormat("costs", r"\ncost:", parse_costs, 10.0)
    monkeypatch.setattr(logprob_formats, "LOGPROB_FORMATS", [row, *logprob_formats.LOGPROB_FORMATS])
    scored = qe_score(logprobs=write_file("cost: 1 3", "log"))
    assert scored["qe_tp"].item() == pytest.approx(-2 * math.log(10))
    assert scored.attrs["notes"][0].endswith("read as costs, with logs in base 10.")
