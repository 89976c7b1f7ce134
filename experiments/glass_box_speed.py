"""Time all the glass-box scores against a plain loop over sentences and passes.

    python experiments/glass_box_speed.py [SENTENCES]

Both run t5-small in 32-bit floats on all cores, and both times include loading it.
"""

import sys
import time
from itertools import permutations

import numpy as np
import pandas as pd
from public import T5, format_markdown_table, publish_table

import nodeele
from nodeele.metrics.lexical import compute_meteor
from nodeele.options import DEFAULT_PASS_COUNT
from nodeele.pretrained import get_default_device, torch, transformers
from nodeele.text.tokenisation import TokenisedText, get_stemmer


@torch.inference_mode()
def score_with_naive_loop(table: pd.DataFrame) -> pd.DataFrame:
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, attn_implementation="eager")
    model.to(get_default_device())
    for module in model.modules():
        # As in the paper's recipe, attention weights are not dropped.
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    rows = []
    for source, translation in table[["source", "translation"]].to_numpy():
        inputs = tokenizer(f"translate English to German: {source}", return_tensors="pt")
        inputs = inputs.to(model.device)
        labels = tokenizer(translation, return_tensors="pt").input_ids.to(model.device)
        plain = model.eval()(**inputs, labels=labels, output_attentions=True)
        distributions = torch.distributions.Categorical(logits=plain.logits[0])
        logprobs = distributions.log_prob(labels[0])
        heads = torch.special.entr(torch.cat(plain.cross_attentions)).sum(dim=3).mean(dim=2)

        model.train()
        tps = np.array(
            [-model(**inputs, labels=labels).loss.item() for _ in range(DEFAULT_PASS_COUNT)]
        )
        limit = 2 * inputs.input_ids.shape[1] + 10
        generated = (
            model.generate(**inputs, max_new_tokens=limit)[0] for _ in range(DEFAULT_PASS_COUNT)
        )
        decoded = (tokenizer.decode(ids, skip_special_tokens=True) for ids in generated)
        hypotheses = [TokenisedText(text, get_stemmer("de")) for text in decoded]
        rows.append(
            {
                "qe_tp": logprobs.mean().item(),
                "qe_softmax_ent": distributions.entropy().mean().item(),
                "qe_sent_std": logprobs.std(correction=0).item(),
                "qe_d_tp": tps.mean(),
                "qe_d_var": tps.var(),
                "qe_d_combo": 1 - tps.mean() / tps.var(),
                "qe_d_lex_sim": np.mean(
                    [compute_meteor(a, [b]) for a, b in permutations(hypotheses, 2)]
                ),
                "qe_ent_min": heads.min().item(),
                "qe_ent_avg": heads.mean().item(),
                "qe_ent_best": heads[0, 0].item(),
            }
        )
    return pd.DataFrame(rows, table.index)


def score_with_nodeele(table: pd.DataFrame) -> pd.DataFrame:
    return nodeele.qe_score(table, mt_model=T5, head=(1, 1)).filter(like="qe_")


def main() -> None:
    size = int(sys.argv[1]) if sys.argv[1:] else 30
    table = nodeele.get_dataset("mlqe.en-de").query("split == 'train'").sample(size, random_state=0)
    seconds, means = {}, {}
    for name, compute_scores in {
        "nodeele": score_with_nodeele,
        "A loop over sentences and passes": score_with_naive_loop,
    }.items():
        started = time.perf_counter()
        means[name] = compute_scores(table).mean()
        seconds[name] = time.perf_counter() - started
    print(pd.DataFrame(means))
    rows = [[n, f"{s / size:.2f}", f"{s / seconds['nodeele']:.1f}"] for n, s in seconds.items()]
    publish_table("qe-speed", format_markdown_table(["", "Seconds a sentence", "Ratio"], rows))


if __name__ == "__main__":
    main()
