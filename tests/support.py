"""Generators of small synthetic corpora with known labels, and helpers that tests share."""

import numpy as np
import pandas as pd

import nodeele
from nodeele.cli.commands import SAMPLE_DIRECTORY
from nodeele.features.extraction import extract_features
from nodeele.features.feature_sets import load_feature_set
from nodeele.models.examples import Examples

JUDGED_PATH, UNJUDGED_PATH = SAMPLE_DIRECTORY / "judged.tsv", SAMPLE_DIRECTORY / "unjudged.tsv"
FEATURES = load_feature_set().features
_LETTERS = np.random.default_rng(0).choice(list("bcdfgklmnprstaeiou"), (400, 6))
VOCABULARY = ["".join(word) for word in _LETTERS]


def sample_words(rng, count):
    return list(rng.choice(VOCABULARY, count))


def corrupt_sentence(rng, sentence, error_count):
    """Return the word list `sentence` as a string, with `error_count` words replaced at random."""
    tokens = list(sentence)
    for index in rng.choice(len(tokens), error_count, replace=False):
        tokens[index] = rng.choice(VOCABULARY)
    return " ".join(tokens)


def make_pairs_table(size=120, seed=0, a_win_rate=0.5, segments_per_document=4):
    """Return `size` pairs of two systems, labelled for the side with fewer replaced words.

    Side A wins with probability `a_win_rate`.
    """
    rng, rows = np.random.default_rng(seed), []
    for index in range(size):
        reference = sample_words(rng, 12)
        error_counts = rng.integers(1, 4), rng.integers(4, 8)
        better, worse = (corrupt_sentence(rng, reference, count) for count in error_counts)
        a_wins = rng.random() < a_win_rate
        rows.append(
            {
                "lp": "en-de",
                "genre": ["legal", "medical"][index // segments_per_document % 2],
                "doc_id": f"d{index // segments_per_document}",
                "seg_id": str(index % segments_per_document),
                "source": " ".join(sample_words(rng, 10)),
                "reference": " ".join(reference),
                "system_a": "north",
                "translation_a": better if a_wins else worse,
                "system_b": "south",
                "translation_b": worse if a_wins else better,
                "label": "a" if a_wins else "b",
            }
        )
    return pd.DataFrame(rows)


def make_scored_table(segment_count=40, system_count=4, seed=0):
    """Return a scored table whose `human_score` is the negated count of replaced words.

    The expected count increases by 1 with each system index.
    """
    rng, rows = np.random.default_rng(seed), []
    for index in range(segment_count):
        source, reference = " ".join(sample_words(rng, 10)), sample_words(rng, 12)
        for system_index in range(system_count):
            error_count = rng.integers(0, 4) + system_index
            rows.append(
                {
                    "lp": "en-de",
                    "genre": ["legal", "medical"][index // 2 % 2],
                    "doc_id": f"d{index // 2}",
                    "seg_id": str(index % 2),
                    "source": source,
                    "reference": " ".join(reference),
                    "system": f"s{system_index}",
                    "translation": corrupt_sentence(rng, reference, error_count),
                    "human_score": -error_count,
                }
            )
    return pd.DataFrame(rows)


def make_word_order_table(size, seed=0, prefix_length=0):
    """Return `size` pairs that differ only in word order: "alpha" before "omega" wins.

    The two markers are never adjacent, and the reference has no word in common with either side,
    so only word order predicts the label. Each translation has `prefix_length` extra leading words.
    """
    rng, table = np.random.default_rng(seed), make_pairs_table(size, seed)
    for index, label in table["label"].items():
        before, between, after = (sample_words(rng, rng.integers(2, 5)) for _ in range(3))
        before = sample_words(rng, prefix_length) + before
        for side in "ab":
            first_marker, last_marker = ("alpha", "omega") if side == label else ("omega", "alpha")
            sentence = [*before, first_marker, *between, last_marker, *after]
            table.loc[index, f"translation_{side}"] = " ".join(sentence)
    return table.assign(reference="xx yy zz")


def make_system_outputs(size=60, seed=0, **error_counts):
    """Return `size` sources, their references, and a dict of outputs by system name.

    `error_counts` maps each system name to n. Each of its lines has n to n + 2 replaced words.
    """
    rng = np.random.default_rng(seed)
    references = [sample_words(rng, 12) for _ in range(size)]
    outputs = {
        name: [corrupt_sentence(rng, line, rng.integers(count, count + 3)) for line in references]
        for name, count in (error_counts or {"north": 1, "south": 4}).items()
    }
    return (
        [" ".join(sample_words(rng, 10)) for _ in references],
        [*map(" ".join, references)],
        outputs,
    )


def fill_sheet(sheet, outputs, preferred_system):
    """Return `sheet` with each row labelled for the side that holds `preferred_system`'s output."""
    is_side_a = sheet["translation_a"].isin(outputs[preferred_system])
    return sheet.assign(label=np.where(is_side_a, "a", "b"))


def get_first_comparison(result):
    return result.to_dict()["comparisons"][0]


def align_pairs(*corpora):
    """Return the pairs of `corpora` in one order, with the columns that all of them have."""
    names = [n for n in corpora[0].pairs if "row_" not in n and all(n in c.pairs for c in corpora)]
    key = ["doc_id", "seg_id", "system_a", "system_b"]
    return [corpus.pairs[names].sort_values(key, ignore_index=True) for corpus in corpora]


def swap_sides(table):
    """Return the pairs `table` with the systems, translations and labels of A and B exchanged."""
    new_names = {
        f"{column}_{side}": f"{column}_{other_side}"
        for column in ("system", "translation")
        for side, other_side in ("ab", "ba")
    }
    return table.rename(columns=new_names).replace({"label": {"a": "b", "b": "a"}})


def build_examples(table):
    corpus = nodeele.read_corpus(table)
    return Examples.from_corpus(corpus, extract_features(corpus.pairs, FEATURES))


def compute_accuracy(predictions):
    return (predictions["winner"] == predictions["label"]).mean()


def run_logistic_cv(table, **options):
    """Cross-validate `table`. `models` defaults to logistic regression, the fastest model."""
    return nodeele.cross_validate(table, **{"models": "logistic", **options})


# Model-written. English, German and Greek phrases that combine into sentences of varied length.
_SUBJECTS = [
    ("The doctor", "Die Ärztin", "Η γιατρός"),
    ("Our new neighbour", "Unser neuer Nachbar", "Ο νέος μας γείτονας"),
    ("A child", "Ein Kind", "Ένα παιδί"),
    ("The government", "Die Regierung", "Η κυβέρνηση"),
    ("My brother", "Mein Bruder", "Ο αδελφός μου"),
]
_PREDICATES = [
    ("buys bread", "kauft Brot", "αγοράζει ψωμί"),
    ("does not answer the question", "beantwortet die Frage nicht", "δεν απαντά στην ερώτηση"),
    ("opens the window", "öffnet das Fenster", "ανοίγει το παράθυρο"),
    ("writes a long letter", "schreibt einen langen Brief", "γράφει ένα μεγάλο γράμμα"),
    ("waits for the train", "wartet auf den Zug", "περιμένει το τρένο"),
    ("sells old furniture", "verkauft alte Möbel", "πουλάει παλιά έπιπλα"),
    ("checks every invoice", "prüft jede Rechnung", "ελέγχει κάθε τιμολόγιο"),
]


def make_parallel_texts(size=120, seed=0):
    """Return `size` aligned lines of natural language for each key: `en`, `de` and `el`."""
    rng, texts = np.random.default_rng(seed), {"en": [], "de": [], "el": []}
    for _ in range(size):
        count = rng.integers(1, 7)
        clauses = rng.integers([len(_SUBJECTS), len(_PREDICATES)], size=(count, 2))
        for index, lines in enumerate(texts.values()):
            sentences = (f"{_SUBJECTS[s][index]} {_PREDICATES[p][index]}." for s, p in clauses)
            lines.append(" ".join(sentences))
    return texts


def drop_words(lines, seed):
    """Return `lines` with one random word removed from each."""
    rng = np.random.default_rng(seed)
    return [
        " ".join(np.delete(tokens, rng.integers(len(tokens)))) for tokens in map(str.split, lines)
    ]


def shift_lines(lines, start, offset=1, stop=None):
    """Return `lines` with the slice `start:stop` rotated left by `offset`."""
    shifted = list(lines)
    shifted[start:stop] = np.roll(np.array(shifted[start:stop], object), -offset).tolist()
    return shifted
