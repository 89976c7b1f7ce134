import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele.corpus.glossary import read_glossary
from nodeele.corpus.pairing import Segment
from nodeele.metrics.base import build_contexts
from nodeele.metrics.risks import CHECKS
from nodeele.metrics.risks.quantities import parse_han_numeral
from nodeele.text.normalisation import normalise_text


def find_spans(flag, lp, source, reference, translation, glossary=None):
    references = (reference,) if isinstance(reference, str) else reference
    terms = read_glossary(glossary) if glossary else None
    ((context,),) = build_contexts([Segment(lp, source, references, (translation,))], terms)
    return CHECKS[flag].find_spans(context)


def find_details(*arguments):
    """Return the `detail` of each span of `find_spans`, or None if the check cannot run."""
    spans = find_spans(*arguments)
    return spans and [span.detail for span in spans]


@pytest.mark.parametrize(
    ("source", "reference", "actual", "expected"),
    [
        *(
            ("2,400", "2.400", equivalent, [])
            for equivalent in ("2400", "2,400", "2 400", "2'400", "2.400,00")
        ),
        ("2,400", "2.400", "2,4", ["2.400 became 2,4"]),
        ("2,400", "2.400", "4.200", ["2.400 became 4.200"]),
        ("2.5", "2,5", "2.50", []),
        ("2.5", "2,5", "25", ["2,5 became 25"]),
        ("0.5", "0,5", "5", ["0,5 became 5"]),
        ("0.5", "0,5", ".5", []),
        ("1,234,567.89", "1.234.567,89", "1 234 567,89", []),
        ("1,00,000", "100.000", "100000", []),
        ("20", "20", "", ["20 lost"]),
        ("", "", "20", ["20 added"]),
        ("20", "20", "٢٠", []),
        ("3", "3", "τρεις", []),
        ("21", "21", "είκοσι ένα", []),
        ("three", "τρία", "3", []),
        ("fifteen", "δεκαπέντε", "πενήντα", ["δεκαπέντε became πενήντα"]),
        ("one tablet", "ένα δισκίο", "δύο δισκία", ["ένα became δύο"]),
        ("thirty (30)", "τριάντα (30)", "εξήντα (30)", ["εξήντα added"]),
        ("24", "24", "είκοσι τεσσάρων", []),
        ("24", "24", "εικοσιτέσσερις", []),
        ("½", "½", "¼", ["½ became ¼"]),
        ("1/2", "1/2", "μισό", []),
        ("10⁶", "10⁶", "10⁹", ["10⁶ became 10⁹"]),
        ("III", "III", "IV", ["III became IV"]),
        ("type 2", "τύπου 2", "τύπου II", []),
        ("1.250 mg", "1,250 mg", "1250 mg", ["1,250 lost"]),
        ("2,400", "2,400", "", ["2,400 lost"]),
        ("3 pm", "3 το απόγευμα", "15:00", []),
        ("%s of %d", "%s από %d", "%2$d και %1$s", []),
        ("-20", "-20", "20", ["-20 became 20"]),
        ("10-20", "10-20", "10 έως 20", []),
        ("1.5 million", "1,5 εκατομμύρια", "1.500.000", []),
        ("5 million", "5 εκατ.", "5 δισεκατομμύρια", ["5 εκατ became 5 δισεκατομμύρια"]),
        ("3:30 pm", "3:30 μ.μ.", "15.30", []),
        ("09/15/2020", "15.09.2020", "15 Σεπτεμβρίου 2020", []),
        ("09/15/2020", "15.09.2020", "16/9/2020", ["15 became 16"]),
        ("1:2,500", "1:2.500", "1:2500", []),
        ("2019-2020", "2019-2020", "2019-20", []),
        ("5 miles", "8 χλμ.", "5 μίλια", []),
        ("9" * 5000, "9" * 5000, "9" * 5000, []),
    ],
)
def test_number_check_compares_values_across_notations(source, reference, actual, expected):
    texts = f"It is {source} here.", f"Είναι {reference} εδώ.", f"Είναι {actual} εδώ."
    assert find_details("number", "en-el", *texts) == expected


@pytest.mark.parametrize(
    ("lp", "source", "reference", "translation"),
    [
        ("en-zh", "1.5 million in 35 towns", "35个城镇有150万人", "三十五个城镇有1,500,000人"),
        ("zh-en", "两万人", "20,000 people", "twenty thousand people"),
        ("en-fr", "90 days", "90 jours", "quatre-vingt-dix jours"),
        ("de-en", "250.000", "250,000", "two hundred and fifty thousand"),
        ("en-de", "10 times", "10 Mal", "zehnmal"),
        ("en-es", "74 patients", "74 pacientes", "setenta y cuatro pacientes"),
        ("en-ru", "2 days", "2 дня", "в течение двух дней"),
        ("", "2,400", "2.400", "2400"),
    ],
)
def test_number_check_accepts_equivalent_number_words(lp, source, reference, translation):
    assert find_details("number", lp, source, reference, translation) == []


@pytest.mark.parametrize(
    ("flag", "lp", "source", "reference", "translation"),
    [
        ("number", "en-de", "twice a day", "zweimal täglich", "dreimal täglich"),
        ("number", "en-zh", "Take 2 tablets", "服用两片", "服用五片"),
        ("negation", "en-de", "Unable to save.", "Kann nicht speichern.", "Kann speichern."),
        ("negation", "en-fr", "Cannot open.", "Impossible d'ouvrir.", "Peut être ouvert."),
        ("negation", "en-de", "Do not take.", "Nicht einnehmen.", "Unbedingt einnehmen."),
        ("negation", "en-zh", "No side effects.", "没有副作用", "有不良反应"),
        ("negation", "en-ru", "No more than 4.", "Не более 4.", "Более 4."),
        ("markup", "en-de", "%s has %d", "%s hat %d", "%d von %s"),
        ("markup", "en-de", "Hi $name, see %2.", "Hallo $name, siehe %2.", "Hallo, siehe %2."),
        ("untranslated", "en-el", "PROVIDED AS IS, so", "ΩΣ ΕΧΕΙ, άρα", "PROVIDED AS IS, άρα"),
    ],
)
def test_checks_flag_errors_and_accept_reference(flag, lp, source, reference, translation):
    assert find_details(flag, lp, source, reference, translation)
    assert not find_details(flag, lp, source, reference, reference)


def test_parse_han_numeral_applies_unit_multipliers():
    numerals = ["十", "十五", "三十五", "一百零五", "两万", "二〇二〇", "一亿二千万", "三百五十万"]
    assert [*map(parse_han_numeral, numerals)] == [
        10,
        15,
        35,
        105,
        20_000,
        2020,
        120_000_000,
        3_500_000,
    ]


NEGATED = {
    "el": ("Η άδεια δεν μπορεί να δοθεί.", "Η άδεια μπορεί να δοθεί."),
    "de": ("Die Lizenz darf nicht erteilt werden.", "Die Lizenz darf erteilt werden."),
    "fr": ("La licence n’est pas accordée.", "La licence est accordée."),
    "es": ("La licencia no puede darse.", "La licencia puede darse."),
    "ru": ("Лицензия не может быть выдана.", "Лицензия может быть выдана."),
    "zh": ("不得发放许可证。", "可以发放许可证。"),
    "en": ("The licence can’t be given.", "The licence can be given."),
}


@pytest.mark.parametrize("target", NEGATED)
@pytest.mark.parametrize("source", ["en", "el", "fi"])
def test_negation_check_flags_lost_and_added_negation_in_each_language(source, target):
    (no, yes), lp = NEGATED[target], f"{source}-{target}"
    source_no, source_yes = NEGATED.get(source, ("Lupaa ei anneta.", "Lupa annetaan."))
    assert find_details("negation", lp, source_no, no, yes)[0].endswith(" lost")
    assert find_details("negation", lp, source_yes, yes, no)[0].endswith(" added")
    assert find_details("negation", lp, source_no, no, no) == []


@pytest.mark.parametrize(
    ("source", "reference", "translation", "expected"),
    [
        ("Do not drive.", "Μην οδηγείτε.", "Οδηγείτε.", ["μην lost"]),
        ("DO NOT OPEN", "ΜΗΝ ΑΝΟΙΓΕΤΕ", "ΑΝΟΙΞΤΕ", ["μην lost"]),
        ("Do not drive.", "Μην οδηγείτε.", "Δεν πρέπει να οδηγείτε.", []),
        ("Do not drive.", "Μην οδηγείτε.", "Απαγορεύεται η οδήγηση.", []),
        ("He never came.", "Δεν ήρθε ποτέ.", "Ποτέ δεν ήρθε.", []),
        ("It will not do.", "Δεν θα γίνει.", "Δε θα γίνει.", []),
        ("It is impossible.", "Είναι αδύνατο.", "Δεν είναι δυνατό.", []),
        ("The buyer pays.", "Ο αγοραστής πληρώνει.", "Ο δε νέος αγοραστής πληρώνει.", []),
        ("Not without it.", "Δεν γίνεται χωρίς αυτό.", "Γίνεται χωρίς αυτό.", ["δεν lost"]),
        ("No food, no drink.", "Μη φας, μην πιεις.", "Μη φας, πιες.", ["μην lost"]),
        ("It is not cheap.", ("Δεν είναι φθηνό.", "Είναι ακριβό."), "Είναι ακριβό.", []),
    ],
)
def test_negation_check_distinguishes_greek_errors_from_paraphrases(
    source, reference, translation, expected
):
    assert find_details("negation", "en-el", source, reference, translation) == expected


@pytest.mark.parametrize("lp", ["en-fi", ""])
def test_negation_check_returns_none_for_unsupported_language(lp):
    assert find_details("negation", lp, "It is not.", "Se ei ole.", "Se on.") is None


@pytest.mark.parametrize(
    ("lp", "reference", "translation", "expected"),
    [
        ("en-el", "Πάρτε 5 mg.", "Take one tablet of Zocor, 5 mg.", ["the whole source"]),
        ("en-el", "Πάρτε ένα δισκίο.", "Πάρτε ένα tablet.", ["tablet"]),
        ("en-el", "Πάρτε ένα δισκίο Ζοκόρ.", "Πάρτε ένα δισκίο Zocor, 5 mg.", []),
        ("en-el", "Πάρτε ένα δισκίο.", "Πάρτε ένα δισκίο (tablet).", []),
        ("en-de", "Nehmen Sie eine Tablette.", "Nehmen Sie one tablet of.", ["one tablet of"]),
        ("en-de", "Take one tablet of Zocor, 5 mg.", "Take one tablet of Zocor, 5 mg.", []),
    ],
)
def test_untranslated_check_flags_copied_words_except_names_and_glosses(
    lp, reference, translation, expected
):
    source = "Take one tablet of Zocor, 5 mg."
    assert find_details("untranslated", lp, source, reference, translation) == expected


def test_empty_check_flags_missing_text_and_missing_words():
    details = [find_details("empty", "en-el", "Yes.", "Ναι.", text) for text in ("", ".", "Ναι")]
    assert details == [["no text"], ["no words"], []]
    assert find_details("empty", "en-el", "...", "…", "...") == []


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("<b>Hi</b> {name}", "{name}, <b>γεια</b>", []),
        ("<b>Hi</b>", "<b>Γεια", ["</b> lost"]),
        ("<b>Hi</b>", "</b>Γεια<b>", ["tags out of order"]),
        ("<b>a</b> <i>b</i>", "<i>β</i> <b>α</b>", []),
        ("<b>a</b> <i>b</i>", "<b>α <i></b> β</i>", ["tags out of order"]),
        ("Hi {name}", "Γεια {όνομα}", ["{name} lost", "{όνομα} added"]),
        ("%1$s of %d", "% 1 $ s από %d", ["%1$s lost"]),
        ("%s of %d", "%2$d και %1$s", []),
        ("{{ n }} left<br/>", "{{n}} ακόμη<br />", []),
        ('<a href="a" title="Hi">x</a>', '<a href="a" title="Γεια">χ</a>', []),
        ('<x id="1"/>', '<x id="2"/>', ['<x id="1"/> lost', '<x id="2"/> added']),
        ("p<0.05 and n>3, 20%d", "p < 0,05 και n > 3, 20 %", []),
    ],
)
def test_markup_check_flags_lost_added_and_misnested_items(source, translation, expected):
    assert find_details("markup", "en-el", source, "αναφορά", translation) == expected


GLOSSARY = {
    "contract": ["σύμβαση", "συμβόλαιο"],
    "contract of sale": "πωλητήριο",
    "side effect": "ανεπιθύμητη ενέργεια",
    "WHO": "ΠΟΥ",
}


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("The Contracts end.", "Λήξη των συμβάσεων.", []),
        ("The contract ends.", "ΤΟ ΣΥΜΒΟΛΑΙΟ ΛΗΓΕΙ.", []),
        ("The contract ends.", "Η συμφωνία λήγει.", ["contract is not σύμβαση or συμβόλαιο"]),
        ("A contract of sale.", "Ένα πωλητήριο.", []),
        ("The contractor, who left.", "Ο εργολάβος.", []),
        ("The WHO.", "Ο οργανισμός.", ["WHO is not ΠΟΥ"]),
        ("No side effects.", "Χωρίς ανεπιθύμητες ενέργειες.", []),
        ("No side-effects.", "Χωρίς παρενέργειες.", ["side effect is not ανεπιθύμητη ενέργεια"]),
    ],
)
def test_term_check_matches_inflected_greek_terms(source, translation, expected):
    assert find_details("term", "en-el", source, "αναφορά", translation, GLOSSARY) == expected


def test_term_check_matches_compounds_and_unspaced_scripts():
    assert (
        find_details(
            "term", "en-de", "a contract", "r", "des Kaufvertrags", {"contract": "Vertrag"}
        )
        == []
    )
    assert (
        find_details("term", "en-de", "a tenant", "r", "der Vermieter", {"tenant": "Mieter"}) != []
    )
    assert (
        find_details("term", "en-ru", "the seller", "r", "права продавца", {"seller": "продавец"})
        == []
    )
    assert (
        find_details("term", "en-de", "employment", "r", "Arbeit", {"employer": "Arbeitgeber"})
        == []
    )
    for term, plural in (("party", "parties"), ("process", "processes"), ("dose", "doses")):
        assert find_details("term", "en-de", plural, "r", "nichts", {term: "Begriff"}) != []
    assert find_details("term", "zh-en", "本合同书有效", "r", "a deal", {"合同": "contract"}) != []
    assert (
        find_details("term", "en-zh", "a contract", "r", "本合同书有效", {"contract": "合同"}) == []
    )
    assert find_details("term", "en-zh", "a contract", "r", "协议") is None


def test_risk_features_agree_with_comparison_flags():
    source, reference = "Do not take 20 <b>pills</b>.", "Μην πάρετε 20 <b>χάπια</b>."
    pair = {"translation_a": "Πάρτε 200 <b>pills.", "translation_b": reference}
    table = pd.DataFrame([{"lp": "en-el", "source": source, "reference": reference, **pair}])
    glossary = {"pill": "χάπι"}
    features = nodeele.feature_table(table, features="legal", glossary=glossary).iloc[0]
    flag_names = {name[:-7] for name, value in features.filter(like="_risk_a").items() if value}
    assert flag_names == {"number", "negation", "untranslated", "markup", "term"}
    assert flag_names == set(nodeele.compare(table, glossary=glossary).flags["flag"])
    assert not features.filter(like="_risk_b").any()


@pytest.mark.parametrize(
    ("flag", "lp", "source", "reference", "translation", "expected"),
    [
        ("number", "en-de", "Take 5 of 20.", "Nimm 5 von 20.", "Nimm 5 von [200].", "target"),
        ("number", "en-de", "Take 5 of [2,400].", "Nimm 5 von 2.400.", "Nimm 5.", "source"),
        ("number", "en-de", "<b>5</b> of <i>[20]</i>", "5 von 20", "5", "source"),
        ("number", "en-de", "5 of 20", "5 von 20", "<b>5</b> von {x} <i>[30]</i>", "target"),
        ("number", "en-de", "5 million", "5 Millionen", "Es sind [5 Milliarden].", "target"),
        ("number", "en-de", "09/15/2020", "15.09.2020", "am 9/[16]/2020", "target"),
        ("number", "de-en", "250 Tage", "250 days", "So, [two hundred and ten] days", "target"),
        ("number", "en-de", "phase III", "Phase III", "Phase [IV] beginnt", "target"),
        ("number", "en-zh", "Take 2 tablets", "服用两片", "服用[五]片", "target"),
        ("number", "en-de", "[both sides]", "2 Seiten", "Seiten", "source"),
        ("negation", "en-de", "İ İ do [not] go.", "Geh nicht.", "Geh.", "source"),
        ("negation", "en-de", "Go.", "Geh.", "İ İ geh [NICHT] weg.", "target"),
        ("negation", "en-el", "No food, [no] drink.", "Μη φας, μην πιεις.", "Μη φας.", "source"),
        ("negation", "fi-de", "[Älä mene.]", "Geh nicht.", "Geh.", "source"),
        (
            "untranslated",
            "en-de",
            "Take one tablet of it",
            "Nimm",
            "Nimm [one tablet of].",
            "target",
        ),
        ("untranslated", "en-de", "Take it", "Nimm es", "[Take it]", "target"),
        ("empty", "en-de", "[Yes.]", "Ja.", "", "source"),
        ("empty", "en-de", "Yes.", "Ja.", "[...]", "target"),
        ("markup", "en-de", "<b>Hi[</b>] there", "Hallo", "<b>Hallo", "source"),
        ("markup", "en-de", "Hi %s", "Hallo", "Hallo %s und [%s]!", "target"),
        ("markup", "en-de", "<b>Hi</b>", "Hallo", "Ja, [</b>Hallo<b>]!", "target"),
        ("term", "en-el", "İ: No [Side-Effects] here.", "αναφορά", "Χωρίς παρενέργειες.", "source"),
        ("repetition", "en-de", "Yes.", "Ja.", f"Also [{'ja ' * 8}ja] gut", "target"),
        ("repetition", "en-de", "Yes.", "", f"[{'ja ' * 8}ja]", "target"),
    ],
)
def test_span_covers_bracketed_text(flag, lp, source, reference, translation, expected):
    marked_text = source if expected == "source" else translation
    source, translation = (text.replace("[", "").replace("]", "") for text in (source, translation))
    (span,) = find_spans(flag, lp, source, reference, translation, GLOSSARY)
    assert (span.category, span.side) == (flag, expected)
    assert (span.start, span.end) == (marked_text.index("["), marked_text.index("]") - 1)


def test_checks_return_valid_spans_and_accept_reference_copy_on_random_text():
    rng = np.random.default_rng(0)
    pieces = [
        *"0159.,:/-−'’ %{}<>·万十月٣²½İ",
        "000",
        "pm",
        " million",
        "not ",
        "δεν ",
        "<b>",
        "12",
    ]
    for lp in ["en-el", "zh-en", "el-zh", "xx-fr", ""] * 300:
        source, reference, other = (
            normalise_text("".join(rng.choice(pieces, 9))) for _ in range(3)
        )
        for flag in ("number", "negation", "untranslated"):
            assert not find_details(flag, lp, source, reference, reference)
        for flag in CHECKS:
            for span in find_spans(flag, lp, source, reference, other, {"1": "."}) or []:
                text = source if span.side == "source" else other
                assert span.detail and 0 <= span.start < span.end <= len(text)


@pytest.mark.parametrize(
    ("flag", "phenomenon", "min_recall"),
    [("number", "numbers_replaced", 0.9), ("negation", "negation", 0.8)],
)
def test_checks_meet_recall_and_false_positive_bounds_on_public_data(
    data_directory, flag, phenomenon, min_recall
):
    def compute_flag_rate(name, select_rows):
        rows = select_rows(
            pd.read_csv(data_directory / "data" / name, sep="\t", keep_default_na=False)
        )
        texts = rows[["lp", "source", "reference", "translation"]].to_numpy()
        return np.mean([bool(find_details(flag, *row)) for row in texts])

    def select_perturbed_rows(table):
        table = table[table["phenomenon"].str.endswith(phenomenon)]
        worse = table["translation_b"].where(table["label"] == "a", table["translation_a"])
        return table.assign(translation=worse)

    assert compute_flag_rate("pairs/demetr.tsv.gz", select_perturbed_rows) >= min_recall
    for name in ("wmt23-mqm.en-de", "wmt23-mqm.zh-en"):
        assert (
            compute_flag_rate(
                f"scored/{name}.tsv.gz", lambda table: table[table["human_score"] == 0]
            )
            < 0.03
        )
