import json
import re

import numpy as np
import pandas as pd
import pytest

from nodeele import InputError
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.lines import read_line_corpus
from nodeele.corpus.validation.checks import ValidationOptions
from support import drop_words, make_parallel_texts, make_system_outputs, shift_lines

TEXTS = make_parallel_texts(200)
SOURCE, REFERENCE = TEXTS["en"], TEXTS["de"]
FIRST, SECOND = drop_words(REFERENCE, 1), drop_words(REFERENCE, 2)


def read_inputs(source=SOURCE, reference=REFERENCE, lp="en-de", allow=False, **outputs):
    outputs = {"first": FIRST, "second": SECOND} | outputs
    outputs = {name: lines for name, lines in outputs.items() if lines is not None}
    validation = ValidationOptions(allow_input_mismatch=allow)
    settings = ReaderSettings(language_pair=lp)
    return read_line_corpus(source, reference, outputs, None, settings, validation, 1)


def get_error_message(**changes):
    with pytest.raises(InputError) as caught:
        read_inputs(**changes)
    return str(caught.value)


def get_line_number(message):
    return int(re.search(r"line (\d+)", message)[1])


def shuffle_lines(lines):
    return np.random.default_rng(0).permutation(lines).tolist()


@pytest.mark.parametrize("lp", ["en-de", "eng-deu", "en-de-CH", None])
def test_valid_input_has_no_warning(lp):
    assert read_inputs(lp=lp).input_warnings == ()


@pytest.mark.parametrize(
    ("start", "offset", "stop"),
    [(0, 1, None), (100, -1, None), (60, 3, None), (20, 40, None), (50, 1, 100), (188, 1, None)],
)
def test_shifted_output_is_rejected_with_its_line(start, offset, stop):
    message = get_error_message(second=shift_lines(SECOND, start, offset, stop))
    assert message.startswith("second, line")
    assert abs(get_line_number(message) - start - 1) <= 3
    assert re.search(rf" {abs(offset)} segments? {'later' if offset > 0 else 'earlier'}", message)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"second": sorted(SECOND, key=len)}, "the output second is (out of order|not aligned)"),
        ({"first": shuffle_lines(FIRST)}, "the output first is (out of order|not aligned)"),
        ({"second": make_parallel_texts(200, seed=5)["de"]}, "the output second is"),
        ({"reference": shift_lines(REFERENCE, 80)}, "reference 1 is shifted.* 1 segment later"),
        ({"reference": shift_lines(REFERENCE, 80), "second": None}, "reference 1 is shifted"),
        ({"reference": [REFERENCE, shift_lines(REFERENCE, 80)]}, "reference 2 is shifted"),
        ({"reference": shuffle_lines(REFERENCE)}, "reference 1 is (out of order|not aligned)"),
        ({"source": shift_lines(SOURCE, 80, -2)}, "source is shifted.* 2 segments earlier"),
        ({"source": shuffle_lines(SOURCE)}, "source is not aligned"),
        ({"first": shift_lines(FIRST, 9), "second": shift_lines(SECOND, 9)}, r"^(first|second), "),
        ({"reference": None, "first": shift_lines(FIRST, 80)}, "the output first is shifted"),
        ({"reference": None, "second": shift_lines(SECOND, 80)}, "the output second is shifted"),
        ({"reference": None, "first": shift_lines(FIRST, 80), "second": None}, "or in the output"),
    ],
)
def test_misalignment_names_displaced_input(changes, expected):
    assert re.search(expected, get_error_message(**changes))


def test_short_displaced_range_is_warning():
    (warning,) = read_inputs(second=shift_lines(SECOND, 50, stop=64)).input_warnings
    assert "the output second is shifted" in warning


@pytest.mark.parametrize(
    "output",
    [
        [""] * 100 + SECOND[100:],
        ["Es tut mir leid, das kann ich nicht übersetzen."] * 200,
        [line[:15] for line in SECOND],
        [" ".join(shuffle_lines(line.split())) for line in SECOND],
        [f"{line} {'und ' * 80 * (index % 10 == 0)}" for index, line in enumerate(SECOND)],
    ],
    ids=["empty", "refusals", "truncated", "word order", "repetition"],
)
def test_low_quality_output_is_not_mismatch(output):
    assert read_inputs(second=output).input_warnings == ()


@pytest.mark.parametrize(("output", "language"), [(SOURCE, "English"), (TEXTS["el"], "Greek")])
def test_one_engine_in_another_language_is_judged_with_warning(output, language):
    (warning,) = read_inputs(second=output).input_warnings
    assert f"the output second is in {language}" in warning


@pytest.mark.parametrize("lp", ["en-de", "de-en", None])
def test_swapped_source_and_reference_are_rejected(lp):
    assert "look exchanged" in get_error_message(source=REFERENCE, reference=SOURCE, lp=lp)


def test_source_as_reference_is_rejected():
    assert "The source is given as the reference" in get_error_message(reference=SOURCE, lp=None)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"lp": "de-en"}, r"source is in English \(en\).*reference 1 is in German \(de\)"),
        ({"lp": "en-zh"}, r"reference 1 is in German \(de\), but the language pair is en-zh"),
        ({"lp": "eng-fra"}, "is in German"),
        ({"lp": "en-nb"}, "is in German"),
        ({"lp": "fr-de"}, "source is in English"),
        ({"lp": "en-el", "reference": None}, "the output first is in German"),
        ({"lp": None, "reference": TEXTS["el"]}, "is in German .*reference 1 is in Greek"),
    ],
)
def test_wrong_language_is_rejected_by_name(changes, expected):
    assert re.search(expected, get_error_message(**changes))


@pytest.mark.parametrize("lp", ["en-zu", "en-lb", "en-gsw", "sco-de", "en-ru-Latn", "qqq-de"])
def test_unknown_or_related_language_is_accepted(lp):
    assert read_inputs(lp=lp).input_warnings == ()


@pytest.mark.parametrize("size", [1, 3, 8, 15, 60])
def test_language_check_ignores_synthetic_words(size):
    for seed in range(10):
        source, reference, outputs = make_system_outputs(size, seed, first=1, second=4)
        assert read_inputs(source, reference, **outputs).input_warnings == ()


def test_output_that_equals_reference_is_rejected():
    assert "the output second equals the reference in 200 of 200" in get_error_message(
        second=REFERENCE
    )
    tokenised = [line.replace(".", " .") for line in REFERENCE]
    assert "circular" in get_error_message(reference=[SECOND[:], tokenised], second=REFERENCE)


def test_partial_copy_of_reference_is_counted():
    (warning,) = read_inputs(second=SECOND[:140] + REFERENCE[140:]).input_warnings
    assert "line 141: the output second equals the reference in 60 of 200 rows (30%)" in warning


def test_short_strings_may_all_equal_reference():
    labels = ["Speichern", "Öffnen", "Hilfe", "Datei", "Drucken", "Suchen"]
    source = ["Save", "Open", "Help", "File", "Print", "Find"]
    assert read_inputs(source, labels, first=labels, second=labels).input_warnings == ()


@pytest.mark.parametrize(
    ("format_name", "content"),
    [
        ("XLIFF", '<?xml version="1.0"?>\n<!-- export -->\n<xliff version="1.2">\n</xliff>'),
        ("TMX", '<?xml version="1.0"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx version="1.4">'),
        ("gettext PO", '# Comment\n\n#: app.py:1\nmsgid "Open"\nmsgstr "Öffnen"'),
        ("SRT", "1\r\n00:00:01,000 --> 00:00:02,500\r\nHallo\r\n"),
        ("WebVTT", "WEBVTT\n\n00:01.000 --> 00:02.000\nHallo"),
        ("SGML", '<refset setid="news">\n<doc docid="1">\n<seg id="1">Hallo</seg>'),
        ("SGML", '<seg id="1">Hallo</seg>\n<seg id="2">Welt</seg>'),
        ("XML", '<?xml version="1.0"?>\n<dataset/>'),
        ("XML", '<resources>\n<string name="a">Hallo</string>\n</resources>'),
        ("JSON", json.dumps([{"text": "Hallo"}, {"text": "Welt"}], indent=2)),
        ("JSON", json.dumps(["Hallo", "Welt"])),
        ("JSON Lines", '{"text": "Hallo"}\n{"text": "Welt"}'),
        ("JSON Lines", "\n".join(map(json.dumps, ["Schöne Grüße", 'Er sagte "ja"']))),
    ],
)
def test_structured_file_is_rejected_by_format_name(write_file, format_name, content):
    message = get_error_message(second=write_file(content, "output.txt"))
    assert f"output.txt, line 1: this is {format_name}," in message


def test_format_suffix_is_rejected_before_decoding(write_file):
    assert "this is TMX" in get_error_message(source=write_file("<tmx/>", "memory.TMX", "utf-16"))


@pytest.mark.parametrize(
    "template", ["<p>{}</p>", '<g id="1">{}</g><x id="2"/>', "[1] {}", "{{name}}: {}", '"{}"']
)
def test_plain_lines_with_markup_are_accepted(template):
    source, reference, first, second = (
        list(map(template.format, lines)) for lines in (SOURCE, REFERENCE, FIRST, SECOND)
    )
    assert read_inputs(source, reference, first=first, second=second).input_warnings == ()


def test_tab_joined_references_are_rejected():
    joined = [f"{a}\t{b}" for a, b in zip(REFERENCE, drop_words(REFERENCE, 3), strict=True)]
    assert "reference 1 has tab-separated fields in 200 of 200" in get_error_message(
        reference=joined
    )


def test_tabs_that_source_also_has_are_accepted():
    source, reference = (
        [f"{index}.\t{line}" if index % 2 else line for index, line in enumerate(lines)]
        for lines in (SOURCE, REFERENCE)
    )
    assert read_inputs(source, reference).input_warnings == ()


@pytest.mark.parametrize(
    ("mark", "output"),
    [
        ("@@", [line.replace("ung", "@@ ung") for line in SECOND]),
        ("▁", ["▁" + line.replace(" ", " ▁") for line in SECOND]),
        ("##", [line.replace("ung", " ##ung") for line in SECOND]),
    ],
)
def test_subword_marks_are_rejected(mark, output):
    assert f"the output second has subword marks ({mark})" in get_error_message(second=output)


def test_placeholders_are_not_subword_marks():
    assert read_inputs(second=[f"@@name@@ ▁▁▁ {line}" for line in SECOND]).input_warnings == ()


@pytest.mark.parametrize(
    ("source", "reference", "output", "expected"),
    [
        ("It is", "C'est", "C&#39;est", "C'est"),
        ("It is", "C'est", "C&amp;#39;est &quot;x&#x22;", 'C\'est "x"'),
        ("A & B", "A & B", "A &amp; B &notit; AT&T;", "A & B &notit; AT&T;"),
        ("A &amp; B", "A &amp; B", "A &amp; B&nbsp;C", "A &amp; B&nbsp;C"),
        ("It &amp; B", "C'est &amp; B", "C&#39;est &amp; B", "C'est &amp; B"),
        ("It is", "C&apos;est", "C&apos;est", "C&apos;est"),
    ],
)
def test_only_entities_that_source_and_reference_lack_are_decoded(
    source, reference, output, expected
):
    result = read_inputs([source], [reference], None, first=[output], second=["x"])
    assert result.translations["translation"][0] == expected
    assert len(result.input_warnings) == (output != expected)


def test_entities_of_escaped_test_set_are_not_decoded():
    reference = [line + " &quot;" * (index % 2) for index, line in enumerate(REFERENCE)]
    output = [f"{line} &quot;" for line in SECOND]
    result = read_inputs(reference=reference, second=output)
    assert result.translations["translation"][1::2].tolist() == output
    assert result.input_warnings == ()


def test_series_with_same_labels_in_another_order_are_rejected():
    table = pd.DataFrame({"source": SOURCE, "reference": REFERENCE, "second": SECOND})
    table = table.sample(frac=1, random_state=0)
    inputs = {name: table[name] for name in table} | {"first": None}
    assert read_inputs(**inputs).input_warnings == ()
    message = get_error_message(**inputs | {"second": table["second"].sort_index()})
    assert "outputs['second'] has the index labels of sources in another order" in message


def test_allowed_mismatch_is_first_warning():
    first = [f"{line} &#39;" for line in FIRST]
    result = read_inputs(first=first, second=shift_lines(SECOND, 50), allow=True)
    mismatch, repair = result.input_warnings
    assert ("is shifted" in mismatch, "judged as decoded" in repair) == (True, True)
