"""Table builders and JSON serialisation for the `check` report."""

from collections.abc import Mapping
from typing import Any

from nodeele.corpus.agreement import Agreement
from nodeele.corpus.validation.checks import Audit, PairStatistics
from nodeele.report import content
from nodeele.report.content import (
    ReportSummary,
    Table,
    format_count,
    format_decimal,
    format_percent,
)
from nodeele.text.normalisation import NORMALISATION
from nodeele.version import __version__

_MAX_KAPPA_ROWS = 15


def serialise_audit(audit: Audit) -> dict[str, Any]:
    return {
        "signature": _build_signature(audit),
        **audit.counts.to_dict(),
        "unjudged": audit.unjudged_count,
        "language_pairs": audit.language_pairs,
        "genres": {genre: counts.to_dict() for genre, counts in audit.genres.items()},
        "systems": audit.systems,
        "warnings": audit.warnings,
        "notes": audit.notes,
    }


def summarise_audit(audit: Audit) -> ReportSummary:
    counts = audit.counts
    details = [f"{counts.segment_count:,} segments"]
    details += [format_count(counts.document_count, "document")] * bool(counts.document_count)
    details += [", ".join(audit.language_pairs)] * bool(audit.language_pairs)
    conclusion = [
        f"{counts.pair_count:,} judged pairs, of which {counts.decisive_count:,} are decisive "
        f"({'; '.join(details)}).",
        *([f"Warning: {warning}" for warning in audit.warnings] or ["Nothing looks wrong."]),
    ]
    by_genre: dict[str | None, PairStatistics] = {None: counts}
    if len(audit.genres) > 1:
        by_genre.update(audit.genres.items())
    agreement_table = build_agreement_table({g: item.agreement for g, item in by_genre.items()})
    tables = [_build_label_table(by_genre), _build_system_table(audit), agreement_table]
    return ReportSummary("Check", conclusion, tables, audit.notes, _build_signature(audit))


def _build_signature(audit: Audit) -> dict[str, str | int]:
    return {"version": __version__, "normalisation": NORMALISATION, "data": audit.digest}


def _build_label_table(by_genre: Mapping[str | None, PairStatistics]) -> Table:
    rows = []
    for genre, statistics in by_genre.items():
        totals = statistics.document_count, statistics.pair_count, statistics.decisive_count
        counts = [f"{count:,}" for count in (*totals, *statistics.label_counts.values())]
        win_rate = _format_win_rate(statistics.label_counts["a"], statistics.label_counts["b"])
        rows.append([_format_row_label(genre, "all"), *counts, win_rate])
    header = ["", "documents", "pairs", "decisive", "a", "b", "tie", "% a"]
    return Table("Labels", header, rows, "% a: of the pairs that are no tie.")


def _build_system_table(audit: Audit) -> Table:
    rows = []
    for system, counts in audit.systems.items():
        win_rate = _format_win_rate(counts["wins"], counts["losses"])
        rows.append([system, *(f"{count:,}" for count in counts.values()), win_rate])
    return Table("Systems", ["system", "wins", "ties", "losses", "% won"], rows)


def build_agreement_table(by_genre: Mapping[str | None, Agreement | None]) -> Table:
    """Return the table of kappa and alpha coefficients in `by_genre` (key None: entire corpus)."""
    agreements = {genre: agreement for genre, agreement in by_genre.items() if agreement}
    rows, legend = [], "kappa: Cohen's, over a, b and tie."
    kappas = agreements[None].kappas if agreements else []
    for overall in sorted(kappas, key=lambda kappa: -kappa.pairs)[:_MAX_KAPPA_ROWS]:
        for genre, agreement in agreements.items():
            label = _format_row_label(genre, f"{overall.a} and {overall.b}")
            rows += [
                [label, f"{k.pairs:,}", format_percent(k.observed), format_decimal(k.kappa, 2)]
                for k in agreement.kappas
                if (k.a, k.b) == (overall.a, overall.b)
            ]
    if len(kappas) > _MAX_KAPPA_ROWS:
        legend += f" These {_MAX_KAPPA_ROWS} of {len(kappas):,} share the most pairs; "
        legend += "`nodeele check --json` has all."
    if agreements and len(agreements[None].annotators) > 2:
        for genre, agreement in agreements.items():
            label = _format_row_label(genre, f"all {len(agreement.annotators)}: alpha")
            observed = format_percent(1 - agreement.disagreements / agreement.pairs)
            alpha = format_decimal(agreement.alpha, 2)
            rows.append([label, f"{agreement.pairs:,}", observed, alpha])
        legend += " alpha: Krippendorff's."
    return Table("Annotators' agreement", ["annotators", "pairs", "% same", "kappa"], rows, legend)


def _format_row_label(genre: str | None, overall_label: str) -> str:
    """Return `genre` indented, or `overall_label` if `genre` is None."""
    return overall_label if genre is None else f"  {genre or content.NO_GENRE}"


def _format_win_rate(win_count: int, loss_count: int) -> str:
    return format_percent(win_count / (win_count + loss_count) if win_count + loss_count else None)
