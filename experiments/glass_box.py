"""The glass-box scores on MLQE, and the test of domain shift, for docs/benchmarks.md.

    NODEELE_DATA=DIR python experiments/glass_box.py

It downloads MLQE and t5-small, and takes about 20 minutes. A second run reuses the model's work.
"""

import pandas as pd
from public import (
    CACHE_DIRECTORY,
    MLQE_PAIRS,
    T5,
    find_tables,
    format_markdown_table,
    publish_table,
)
from scipy import stats

import nodeele
from nodeele.parallel import batch_by_length
from nodeele.qe.mt.model import TranslationModel

# Fomicheva et al. (2020), who give absolute values.
PAPER = {"qe_tp": [0.399, 0.486, 0.208, 0.257], "qe_sent_std": [0.418, 0.471, 0.264, 0.301]}
PAPER_EN_DE = {
    "qe_tp": 0.208,
    "qe_softmax_ent": 0.147,
    "qe_sent_std": 0.264,
    "qe_d_tp": 0.259,
    "qe_d_var": 0.164,
    "qe_d_combo": 0.189,
    "qe_d_lex_sim": 0.172,
    "qe_ent_min": 0.000,
    "qe_ent_avg": 0.090,
    "qe_ent_best": 0.241,
}
SOURCES_PER_DOMAIN = 300


def evaluate_published_logprobs() -> str:
    table = pd.concat(nodeele.get_dataset(f"mlqe.{pair}") for pair in MLQE_PAIRS)
    correlations = (
        nodeele.qe_evaluate(nodeele.qe_score(table)).to_frame().set_index(["score", "lp"])["r"]
    )
    rows = []
    for name, paper_values in PAPER.items():
        rows.append([f"`{name}`", *(f"{correlations[name, pair]:.4f}" for pair in MLQE_PAIRS)])
        rows.append(["the paper's", *(f"{value:.3f}" for value in paper_values)])
    return format_markdown_table(["Score", *MLQE_PAIRS], rows)


def evaluate_t5_scores() -> str:
    table = nodeele.get_dataset("mlqe.en-de")
    scored = nodeele.qe_score(
        table, split="test20", mt_model=T5, resume=CACHE_DIRECTORY / "mlqe.resume"
    )
    print(*scored.attrs["notes"], sep="\n")
    rows = [
        [
            f"`{row.score}`",
            f"{row.r:.3f}" if row.outperformed_by else f"**{row.r:.3f}**",
            f"{row.low:.3f} to {row.high:.3f}",
            f"{PAPER_EN_DE[row.score]:.3f}" if row.score in PAPER_EN_DE else "",
        ]
        for row in nodeele.qe_evaluate(scored).to_frame().itertuples()
    ]
    return format_markdown_table(
        ["Score", "r", "95% interval", "The paper, with the engine itself"], rows
    )


def translate_with_t5(sources: list[str]) -> pd.DataFrame:
    model = TranslationModel(T5)
    prompt = model.prompts.build_prompt("en-de", None)
    ids, texts = model.tokenise_sources(sources, prompt), dict[int, str]()
    for batch in batch_by_length(list(map(len, ids)), 4 * model.batch_token_limit):
        encoded = model.encode_sources([ids[index] for index in batch], [0] * len(batch), None)
        texts.update(
            zip(batch, model.translate_sources(encoded, model.get_start_ids(prompt)), strict=True)
        )
    return pd.DataFrame(
        {"lp": "en-de", "source": sources, "translation": pd.Series(texts).sort_index()}
    )


def measure_domain_shift() -> str:
    wikipedia = nodeele.get_dataset("mlqe.en-de").query("split == 'test20'")
    medical = nodeele.read_corpus(find_tables("bio-mqm.en-de")["bio-mqm.en-de"]).pairs
    scored = []
    for table in (wikipedia, medical):
        sources = table["source"].drop_duplicates().sample(SOURCES_PER_DOMAIN, random_state=0)
        translated, resume = translate_with_t5(sources.tolist()), CACHE_DIRECTORY / "shift.resume"
        scored.append(nodeele.qe_score(translated, mt_model=T5, scores="tp,d_tp", resume=resume))
    rows = []
    for name in ("qe_tp", "qe_d_tp"):
        in_domain, out_of_domain = (table[name] for table in scored)
        deviation = ((in_domain.var() + out_of_domain.var()) / 2) ** 0.5
        p_value = stats.ttest_ind(in_domain, out_of_domain, equal_var=False).pvalue
        shift = (out_of_domain.mean() - in_domain.mean()) / deviation
        means = f"{in_domain.mean():.3f}", f"{out_of_domain.mean():.3f}"
        rows.append([f"`{name}`", *means, f"{shift:+.2f}", f"{p_value:.2g}"])
    return format_markdown_table(
        ["Score", "Wikipedia", "Medical", "Shift in deviations", "p"], rows
    )


if __name__ == "__main__":
    publish_table("qe-published", evaluate_published_logprobs())
    publish_table("t5", evaluate_t5_scores())
    publish_table("shift", measure_domain_shift())
