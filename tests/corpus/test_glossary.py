import pandas as pd
import pytest

from nodeele import InputError
from nodeele.corpus.glossary import read_glossary

ENTRIES = (("side effect", "παρενέργεια"), ("dose", "δόση"), ("dose", "δοσολογία"))
ROWS = "side effect\tπαρενέργεια\ndose\tδόση\ndose\tδοσολογία\n"


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        "\ufeff" + ROWS.replace("\n", "\r\n\r\n"),
        "Source\tTarget\n" + ROWS,
        "Terms of 2024\n\nEnglish\tGreek\n" + ROWS,
        ("en-US\tel\n" + ROWS).replace("\t", ";"),
        'side effect,παρενέργεια,"a note; long"\ndose,δόση | δοσολογία\n',
        "id\tEL\tEN\n1\tπαρενέργεια\tside\xa0effect\n2\tδόση|δοσολογία\tdose\n",
        "id\tGreek\tEnglish\n1\tπαρενέργεια\tside effect\n2\tδόση|δοσολογία\tdose\n",
        "note,translation,term\n,παρενέργεια,side effect\n,δόση|δοσολογία,dose\n",
    ],
)
def test_read_glossary_detects_delimiter_and_header(write_file, content):
    assert read_glossary(write_file(content), ["en-el"]).entries == ENTRIES


def test_read_glossary_accepts_workbook_mapping_and_dataframe(tmp_path):
    pd.DataFrame(ENTRIES, columns=["source", "target"]).to_excel(tmp_path / "g.xlsx")
    assert read_glossary(tmp_path / "g.xlsx").entries == ENTRIES
    terms = {"side effect": "παρενέργεια", "dose": ["δόση", "δοσολογία"]}
    frame = pd.DataFrame(ENTRIES, columns=["source", "target"])[["target", "source"]]
    assert {read_glossary(source).entries for source in (terms, ENTRIES, frame)} == {ENTRIES}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "contains no terms"),
        ("source,target\n", "contains no terms"),
        (ROWS + "tablet\n", "row 4: 'tablet' has no translation"),
        ('a,"b\nc,d\n', "unbalanced quotation mark"),
    ],
)
def test_read_glossary_rejects_invalid_file(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_glossary(write_file(content))
