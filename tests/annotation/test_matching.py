import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.formats.writer import write_table
from support import fill_sheet, get_first_comparison, make_system_outputs

SOURCES, REFERENCES, OUTPUTS = make_system_outputs()
TEXTS = SOURCES, REFERENCES, OUTPUTS


def get_human_result(judged, *texts):
    return get_first_comparison(nodeele.compare(*(texts or TEXTS), judged=judged))["human"]


def test_matching_is_invariant_to_row_and_side_order():
    judged = fill_sheet(nodeele.sheet(*TEXTS, size=30), OUTPUTS, "north")
    judged.loc[:9, "label"] = "tie"
    minimal = judged[["source", "translation_a", "translation_b", "label"]][::-1]
    swapped = minimal.rename(
        columns={"translation_a": "translation_b", "translation_b": "translation_a"}
    )
    swapped = swapped.replace({"label": {"a": "b", "b": "a"}})
    assert get_human_result(swapped) == get_human_result(judged) | {"sample": "assumed random"}
    assert "assumed random" in str(nodeele.compare(*TEXTS, judged=minimal)).replace("\n ", "")


def test_judgments_of_two_annotators_are_averaged():
    sample = nodeele.sheet(*TEXTS, size=30)
    result = get_human_result(
        [fill_sheet(sample, OUTPUTS, "north"), fill_sheet(sample, OUTPUTS, "south")]
    )
    assert (result["judgments"], result["estimate"]) == (30, pytest.approx(0.5, abs=0.01))


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_duplicate_segment_is_sampled_and_counted_once():
    def repeat_first_line(lines):
        return [lines[0]] * 50 + lines[1:10]

    texts = (
        *map(repeat_first_line, TEXTS[:2]),
        {n: repeat_first_line(o) for n, o in OUTPUTS.items()},
    )
    judged = fill_sheet(nodeele.sheet(*texts), OUTPUTS, "north")
    assert sorted(judged["source"]) == sorted(SOURCES[:10])
    copies = pd.concat([judged] * 3).drop(columns=["seg_id", "sheet_draw"])
    assert [get_human_result(table, *texts)["judgments"] for table in (judged, copies)] == [10, 10]


def test_matching_reports_edited_row_and_rejects_other_outputs():
    judged = fill_sheet(nodeele.sheet(*TEXTS, size=30), OUTPUTS, "north")
    edited = judged.copy()
    edited.loc[0, "translation_a"] += " corrected"
    notes = " ".join(nodeele.compare(*TEXTS, judged=edited).notes)
    assert f"not the compared ones: 1 ({judged['seg_id'][0]})" in notes
    # The rows that still fit a retrained system are those on which it did not change.
    retrained = OUTPUTS | {"south": OUTPUTS["south"][:30] + REFERENCES[30:]}
    with pytest.raises(InputError, match="does not match the outputs"):
        get_human_result(judged, SOURCES, REFERENCES, retrained)


@pytest.mark.parametrize("columns", [slice(None), slice(1, 6)])
def test_coincidental_matches_give_third_system_no_human_sample(columns):
    judged = fill_sheet(nodeele.sheet(*TEXTS, size=40), OUTPUTS, "north").iloc[:, columns]
    third = np.where(np.arange(60) % 2, OUTPUTS["south"], REFERENCES)
    result = nodeele.compare(SOURCES, REFERENCES, OUTPUTS | {"third": third}, judged=judged)
    actual = [
        pair["human"] and pair["human"]["judgments"] for pair in result.to_dict()["comparisons"]
    ]
    assert actual == [40, None, None]


@pytest.mark.parametrize("mediator", ["Max", "max.tsv.gz", "PATH"])
def test_comparison_and_reader_resolve_the_same_mediator_file(tmp_path, mediator):
    sheet, paths = nodeele.sheet(*TEXTS, size=30), []
    for name, system in {"anna": "north", "ben": "south", "max": "north"}.items():
        paths.append(tmp_path / f"{name}.tsv.gz")
        write_table(fill_sheet(sheet, OUTPUTS, system), paths[-1])
    mediator = mediator.replace("PATH", str(paths[-1]))
    assert nodeele.read_corpus(paths, mediator=mediator).mediator == "max"
    notes = nodeele.compare(*TEXTS, judged=paths, mediator=mediator).notes
    assert "Segments that the mediator decides: 30." in notes
