"""A test oracle for the glass-box scores: unbatched, with the model in training mode for dropout.

It uses nodeele's dropout masks, but none of its scoring code. The masks are injected into the
model's calls of `torch.nn.functional.dropout`, in call order.
"""

import itertools
import statistics
from unittest.mock import patch

import torch
import transformers
from nltk.translate.meteor_score import meteor_score
from torch.distributions import Categorical

from nodeele.qe.mt.model import DropoutMasks, find_dropout_sites
from nodeele.text.tokenisation import get_stemmer, tokenise_text


class EmptyWordNet:
    def synsets(self, word):
        return []


class NaiveScorer:
    def __init__(self, model_name, language, prefix="", codes=None, passes=3, seed=0):
        languages = dict(zip(("src_lang", "tgt_lang"), codes or (), strict=False))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, **languages)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            model_name, attn_implementation="eager", use_kernels=False
        )
        self.language, self.prefix, self.passes = language, prefix, passes
        self.max_length = getattr(self.model.config, "max_position_embeddings", 1024)
        self.masks = DropoutMasks(seed, passes, self.max_length, "cpu")
        # A language code is the first target token. It is forced, so it is not scored.
        self.forced_token_count = 1 if codes else 0

    @torch.no_grad()
    def run_forward_pass(self, source, labels, pass_index=None):
        """Return the model's output for `labels`. Dropout is off if `pass_index` is None."""
        remaining_sites = iter(find_dropout_sites(self.model))

        def apply_dropout(activations, p=0.5, training=True, inplace=False):
            is_attention = activations.dim() == 4
            if is_attention or not training or not p:
                return activations
            site = next(remaining_sites)
            assert site.rate == p
            return activations * self.masks.get_mask(
                site, torch.tensor([pass_index]), 0, *activations.shape[1:]
            )

        self.model.train(pass_index is not None)
        inputs = self.tokenizer(self.prefix + source, return_tensors="pt")
        with patch("torch.nn.functional.dropout", apply_dropout):
            output = self.model(**inputs, labels=torch.tensor([labels]), output_attentions=True)
        assert pass_index is None or next(remaining_sites, None) is None
        return output

    def compute_logprobs(self, output, labels):
        log_softmax = output.logits[0].double().log_softmax(-1)
        logprobs = [log_softmax[index, token].item() for index, token in enumerate(labels)]
        return logprobs[self.forced_token_count :]

    def decode_greedily(self, source, pass_index):
        config = self.model.config
        token_ids = self.tokenizer(text_target="")["input_ids"][: self.forced_token_count]
        source_length = len(self.tokenizer(self.prefix + source)["input_ids"])
        for _ in range(min(2 * source_length + 10, self.max_length - 1 - self.forced_token_count)):
            output = self.run_forward_pass(source, [*token_ids, config.eos_token_id], pass_index)
            logits = output.logits[0, -1]
            logits[config.pad_token_id] = -torch.inf
            token_ids.append(int(logits.argmax()))
            if token_ids[-1] == config.eos_token_id:
                break
        return self.tokenizer.decode(token_ids[self.forced_token_count :], skip_special_tokens=True)

    def compute_meteor(self, text, reference):
        stemmer = get_stemmer(self.language)
        return meteor_score(
            [tokenise_text(reference)], tokenise_text(text), stemmer=stemmer, wordnet=EmptyWordNet()
        )

    def compute_scores(self, source, translation, head):
        """Return all `qe_*` scores by column name. `head` is a 1-based (layer, head) tuple."""
        labels = self.tokenizer(text_target=translation)["input_ids"]
        output = self.run_forward_pass(source, labels)
        logprobs = self.compute_logprobs(output, labels)
        scored_steps = slice(self.forced_token_count, None)
        distributions = Categorical(logits=output.logits[0, scored_steps])
        head_entropies = {
            (layer, head_number): Categorical(rows[scored_steps]).entropy().mean()
            for layer, weights in enumerate(output.cross_attentions, start=1)
            for head_number, rows in enumerate(weights[0], start=1)
        }
        pass_indices = range(self.passes)
        mean_logprobs = [
            statistics.mean(self.compute_logprobs(self.run_forward_pass(source, labels, i), labels))
            for i in pass_indices
        ]
        hypotheses = [self.decode_greedily(source, pass_index) for pass_index in pass_indices]
        return {
            "qe_tp": statistics.mean(logprobs),
            "qe_softmax_ent": distributions.entropy().mean().item(),
            "qe_sent_std": statistics.pstdev(logprobs),
            "qe_d_tp": statistics.mean(mean_logprobs),
            "qe_d_var": statistics.pvariance(mean_logprobs),
            "qe_d_combo": 1 - statistics.mean(mean_logprobs) / statistics.pvariance(mean_logprobs),
            "qe_d_lex_sim": statistics.mean(
                itertools.starmap(self.compute_meteor, itertools.permutations(hypotheses, 2))
            ),
            "qe_d_lex_match": statistics.mean(
                self.compute_meteor(translation, h) for h in hypotheses
            ),
            "qe_ent_min": min(head_entropies.values()).item(),
            "qe_ent_avg": statistics.mean(map(float, head_entropies.values())),
            "qe_ent_best": head_entropies[head].item(),
        }
