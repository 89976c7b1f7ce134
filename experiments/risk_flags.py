"""Measure each risk flag: its recall on DEMETR, and its rate on faultless translations.

NODEELE_DATA=DIR python experiments/risk_flags.py
"""

import pandas as pd
from public import find_tables, format_markdown_table, publish_table

from nodeele.corpus.pairing import Segment
from nodeele.metrics.base import build_contexts
from nodeele.metrics.risks import CHECKS
from nodeele.text.normalisation import normalise_text

PHENOMENA = {
    "number": "critical_id10_numbers_replaced",
    "negation": "critical_id8_negation",
    "untranslated": "critical_id4_codemix",
    "empty": "base_id33_empty",
}
# There is no public glossary for these sets.
FLAGS = [flag for flag in CHECKS if flag != "term"]
ERROR_FREE_SCORES = {"wmt23-mqm": 0, "wmt24-esa": 100, "bio-mqm": 0, "ted-mqm": 0}


def compute_flags(table: pd.DataFrame) -> pd.DataFrame:
    """Return a column for each flag: 1, 0, or NaN where the check did not apply."""
    rows = []
    for lp, *texts in table[["lp", "source", "reference", "translation"]].to_numpy():
        source, reference, translation = map(normalise_text, texts)
        ((context,),) = build_contexts([Segment(lp, source, (reference,), (translation,))], None)
        results = (CHECKS[flag].find_spans(context) for flag in FLAGS)
        rows.append([None if spans is None else bool(spans) for spans in results])
    return pd.DataFrame(rows, columns=FLAGS, dtype=float)


def format_flag_rate(flags: pd.Series) -> str:
    return "not checked" if flags.isna().all() else f"{100 * flags.mean():.1f}"


def main() -> None:
    demetr = pd.read_csv(find_tables("demetr")["demetr"], sep="\t", keep_default_na=False)
    perturbed = demetr["translation_b"].where(demetr["label"] == "a", demetr["translation_a"])
    rows = []
    for flag, phenomenon in PHENOMENA.items():
        flags = compute_flags(
            demetr.assign(translation=perturbed)[demetr["phenomenon"] == phenomenon]
        )
        rows.append([f"`{flag}`", phenomenon, f"{len(flags):,}", format_flag_rate(flags[flag])])
    publish_table("recall", format_markdown_table(["Flag", "Phenomenon", "Cases", "Caught"], rows))

    results = {}
    for corpus, best in ERROR_FREE_SCORES.items():
        for name, path in find_tables(corpus).items():
            table = pd.read_csv(path, sep="\t", keep_default_na=False)
            translations = table.groupby(["seg_id", "doc_id", "system"])
            table["human_score"] = translations["human_score"].transform("mean")
            table = table.drop_duplicates(["seg_id", "doc_id", "system"])
            results[name] = compute_flags(table[table["human_score"] == best])
    results["**All**"] = pd.concat(results.values())
    rows = [
        [n, f"{len(r):,}", *(format_flag_rate(r[flag]) for flag in FLAGS)]
        for n, r in results.items()
    ]
    publish_table("faultless", format_markdown_table(["Table", "Translations", *FLAGS], rows))


if __name__ == "__main__":
    main()
