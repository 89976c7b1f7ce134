import json

import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.formats import mqm, read_sources, read_tables
from nodeele.corpus.spans import Span
from support import align_pairs

MQM_TEXT = """\
system|doc|docSegId|globalSegId|rater|source|target|category|severity|# Documentation
one|d|1|7|r1|"Go|<v>Geh</v> "da|Accuracy/Mistranslation|Major
one|d|1|7|r1|"<v>Go</v>|Geh "da|Fluency/Punctuation|minor
one|d|1|7|r2|"Go|Geh "da|No-error|No-error
one|d|1|7|r2|"Go|Geh "planted|Found|HOTW-test
two|d|1|7|r1|"Go|<v>Xyz</v>|Non-translation!|Major
two|d|1|7|r1|<v>"Go</v>|Xyz|Source issue|Major
refA|d|1|7|r1|"Go|Los|Style/Awkward|Minor
refB|d|1|7|r1|"Go|Geh|No-error|No-error
one|d|2|8|r1|Stay|Bleib|No-error|No-error
""".replace("|", "\t")


def make_row(system, category="No-error", severity="No-error", rater="r1", segment=1, **metadata):
    ids = [system, "d", str(segment), "0", rater]
    texts = ['Say "hi"', f"{system} grüßt", category, severity]
    return "\t".join([*ids, *texts, json.dumps({"segment": metadata})])


ROWS = [make_row("one", "Style/Awkward", "Minor"), make_row("two", "Accuracy/Omission", "Major")]


@pytest.fixture
def corpus_factory(write_file):
    return lambda *rows, **options: nodeele.read_corpus(
        write_file("\n".join(rows) + "\n"), **options
    )


def get_scores(corpus):
    return corpus.input_rows[["system", "human_score"]].to_numpy().tolist()


def test_mqm_penalties_match_hand_computed_sums(write_file):
    corpus = nodeele.read_corpus(
        path := write_file(MQM_TEXT, "mqm_test_ende.tsv"), lower_is_better=True
    )
    assert corpus.input_rows[["system", "annotator", "human_score"]].to_numpy().tolist() == [
        ["one", "r1", "-5.1"],
        ["one", "r2", "0.0"],
        ["two", "r1", "-25.0"],
    ]
    columns = ["lp", "seg_id", "source", "references", "translation_a", "label"]
    assert corpus.pairs.loc[0, columns].tolist() == ["en-de", "7", '"Go', ("Geh",), 'Geh "da', "a"]
    assert "the reference is refB, and refA left out" in corpus.notes[0]
    assert "lacks their segment: 1" in corpus.notes[0]
    assert nodeele.read_corpus(path, columns="reference=refA").pairs["references"][0] == ("Los",)


def test_mqm_supports_column_mapping_metrics_and_separate_reference_file(write_file):
    combined = nodeele.read_corpus(write_file(MQM_TEXT))
    header, *lines = (
        MQM_TEXT.replace("rater", "Bewerter").replace("docSegId", "metric_M").splitlines(True)
    )
    parts = [
        write_file("".join([header, *part]), f"{n}.tsv")
        for n, part in enumerate([lines[6:8], lines[:6]])
    ]
    split = nodeele.read_corpus(parts, columns="annotator=Bewerter")
    assert split.input_rows["human_score"].equals(combined.input_rows["human_score"])
    assert split.score_names == ["metric_M"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MQM_TEXT.replace("minor", "Huge"), "line 3: the severity 'Huge'"),
        (MQM_TEXT.replace("docSegId", "Severity"), "duplicate column severity"),
        (MQM_TEXT.replace("<v>Geh</v>", "Lauf"), "different translation by the same system"),
        (MQM_TEXT.replace("ref", "Ann"), "AnnA, AnnB. Pass columns='reference="),
    ],
)
def test_malformed_mqm_raises_input_error(write_file, content, message):
    with pytest.raises(InputError, match=message):
        nodeele.read_corpus(write_file(content))


@pytest.mark.parametrize("pair", ["en-de", "zh-en"])
def test_ted_files_reproduce_published_scores_and_scored_table(data_directory, pair):
    code = pair.replace("-", "")
    (path,) = data_directory.glob(f"data/published/google/*/*/ted/{code}/mqm_ted_{code}.tsv")
    ratings = mqm.aggregate_ratings(read_tables(path)[0], ReaderSettings()).cells
    means = ratings.groupby(["system", "seg_id"])["human_score"].mean().to_dict()
    lines = path.with_suffix(".avg_seg_scores.tsv").read_text().splitlines()[1:]
    names = {"ref-A": "ref", "ref-B": "refB"}
    rows = (line.split() for line in lines if "None" not in line)
    assert means == {
        (names.get(system, system), seg_id): float(score) for system, score, seg_id in rows
    }

    actual = nodeele.read_corpus(path)
    table = pd.read_csv(
        data_directory / f"data/scored/ted-mqm.{pair}.tsv.gz", sep="\t", keep_default_na=False
    )
    table = table.sort_values(
        "system", key=lambda names: names.map(actual.systems.index), kind="stable"
    )
    expected = nodeele.read_corpus(table.drop(columns="genre"))
    pd.testing.assert_frame_equal(*align_pairs(actual, expected), check_dtype=False)


@pytest.mark.parametrize(
    ("category", "severity", "expected"),
    [
        ("Accuracy/Creative Reinterpretation", "Major", 0),
        ("accuracy/creative_reinterpretation", "minor", 0),
        ("Source issue", "Major", 0),
        ("Source error", "Major", 0),
        ("Non_translation!", "Major", 25),
        ("Other/Non-translation", "Minor", 25),
        ("Fluency/Punctuation", "Minor", 0.1),
        ("Fluency/Punctuation", "Major", 5),
        ("Fluency/Spelling", "Trivial", 0.1),
        ("Accuracy/Source language fragment", "Critical", 5),
        ("Style/Awkward", "Neutral", 0),
    ],
)
def test_penalties_equal_marot_defaults(corpus_factory, category, severity, expected):
    corpus = corpus_factory(
        mqm.MAROT_HEADER, make_row("one", category, severity), ROWS[1], make_row("ref")
    )
    assert float(get_scores(corpus)[0][1]) == -expected


def test_marot_header_and_metadata_field_are_optional(corpus_factory):
    expected = corpus_factory(mqm.MAROT_HEADER, *ROWS, make_row("ref")).pairs
    assert corpus_factory(*ROWS, make_row("ref").rpartition("\t")[0]).pairs.equals(expected)
    with pytest.raises(nodeele.InputError, match="line 3: the severity 'Huge'"):
        corpus_factory("", ROWS[0], make_row("two", severity="Huge"), make_row("ref"))


def test_headerless_file_supports_title_line_and_quoting(corpus_factory):
    rows = [*ROWS, make_row("ref")]
    quoted = ['"' + row.replace('"', '""').replace("\t", '"\t"') + '"\t' for row in rows]
    assert corpus_factory("Round 2", *quoted).pairs.equals(corpus_factory(*rows).pairs)


def test_system_name_variants_are_unified(corpus_factory):
    rows = [make_row(system, segment=n) for n in (1, 2) for system in ("one", "two", "ref")]
    corpus = corpus_factory(*rows[:-1], "Ref." + rows[-1].removeprefix("ref"))
    assert corpus.pairs["references"].tolist() == [("ref grüßt",)] * 2
    assert "'Ref.' is taken for 'ref'" in corpus.notes[0]


def test_metadata_row_is_not_counted_as_rating(corpus_factory):
    unrated = [make_row(system, "", "", "", metrics={"M": 1}) for system in ("one", "three", "ref")]
    corpus = corpus_factory(*unrated, *ROWS)
    assert get_scores(corpus) == [["three", ""], ["one", "-1.0"], ["two", "-5.0"]]
    assert corpus.select_judged_pairs().pairs["label"].tolist() == ["a"]


@pytest.mark.parametrize(
    "references",
    [
        {"references": {"A": "Sag hallo", "B": "Grüß mal"}},
        {"reference_tokens": {"A": ["Sag", " ", "hallo"], "B": ["Grüß", " ", "mal"]}},
    ],
)
def test_references_are_read_from_metadata_of_any_row(corpus_factory, references):
    rows = ROWS[0], make_row("two", primary_reference="B", **references)
    assert corpus_factory(*rows).pairs["references"].tolist() == [("Grüß mal",)]
    assert corpus_factory(*rows, columns="reference=A").pairs["references"].tolist() == [
        ("Sag hallo",)
    ]


def test_malformed_metadata_error_names_line(corpus_factory):
    with pytest.raises(nodeele.InputError, match="line 2: metadata is not"):
        corpus_factory(ROWS[0], make_row("two", references={"A": 3}))


def test_constant_global_id_does_not_merge_segments(corpus_factory):
    systems = ("one", "two", "ref")
    corpus = corpus_factory(
        *(make_row(s, "Other", "Minor", segment=n) for n in (1, 2) for s in systems)
    )
    assert corpus.input_rows["human_score"].tolist() == ["-1.0"] * 4


def test_automqm_ratings_are_excluded_if_human_ratings_exist(corpus_factory):
    corpus = corpus_factory(
        *ROWS, make_row("ref"), make_row("one", "Non-translation", "Major", "AutoMQM-x")
    )
    assert get_scores(corpus) == [["one", "-1.0"], ["two", "-5.0"]]
    assert "AutoMQM's: 1" in corpus.notes[0]


def test_spans_keep_side_offsets_category_severity_and_rater(write_file):
    (table,) = read_sources(write_file(MQM_TEXT), ReaderSettings())
    assert table.spans == {
        2: [
            Span("target", 0, 3, "accuracy/mistranslation", "major", "r1"),
            Span("source", 1, 3, "fluency/punctuation", "minor", "r1"),
        ],
        6: [
            Span("target", 0, 3, "non-translation!", "major", "r1"),
            Span("source", 0, 3, "source issue", "major", "r1"),
        ],
    }
    assert table.cells.index.tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("  u\u0308ber   <v>die</v> Stadt", [(5, 8)]),
        ("<v>über</v> die <v>Stadt</v>", [(0, 4), (9, 14)]),
        ("über <v>die Stadt", [(5, 14)]),
        ("über<v></v> die Stadt", [(4, 4)]),
        ("über die Stadt", [(0, 0)]),
    ],
)
def test_span_offsets_refer_to_normalised_text(target, expected):
    row = {"system": "one", "source": "s", "reference": "r", "target": target, "comment": "why"}
    frame = pd.DataFrame([row | {"category": "Other", "severity": "Minor"}])
    (table,) = read_sources(frame, ReaderSettings())
    assert table.cells["translation"].tolist() == ["über die Stadt"]
    assert table.spans[0] == [
        Span("target", *span, "other", "minor", "", "why") for span in expected
    ]
