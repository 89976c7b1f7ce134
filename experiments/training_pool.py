"""The training data of the two built-in judges, and their export into the package."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from public import find_tables

import nodeele
from nodeele.features.encoder import EncoderId
from nodeele.features.extraction import extract_features
from nodeele.models import storage
from nodeele.models.calibration import Calibration
from nodeele.models.examples import Examples, Scaler
from nodeele.models.judge import compute_source_hashes
from nodeele.models.linear import LinearModel, LinearWeights
from nodeele.models.network.inference import OnnxScorer
from nodeele.models.network.training import create_linear_network_weights, export_onnx
from nodeele.models.storage import Provenance

CREDITS = {
    "bio-mqm": "Bio-MQM, labelled by medical linguists (Zouhar et al. 2024); "
    "amazon-science/bio-mqm-dataset, Apache-2.0",
    "ted-mqm": "MQM of TED talks, labelled by professional translators (Freitag et al. 2021); "
    "google/wmt-mqm-human-evaluation, Apache-2.0",
    "demetr": "DEMETR, translations damaged on purpose (Karpinska et al. 2022); "
    "marzenakrp/demetr, MIT",
}
HUMAN_LABELLED_CORPORA = ("bio-mqm", "ted-mqm")
# Bio-MQM scores many cut-off outputs as faultless. They would teach that omissions cost nothing.
MIN_LENGTH_RATIO = 0.75


@dataclass(frozen=True)
class TrainingPool:
    """The decisive pairs of some corpora, with the name of each one's table."""

    corpus: nodeele.Corpus
    examples: Examples
    table: pd.Series
    encoder: EncoderId | None

    @classmethod
    def from_corpora(
        cls, corpora: list[str], features: list[str], encoder: EncoderId | None
    ) -> Self:
        frames = [
            pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False).assign(table=name)
            for name, path in find_tables(*corpora).items()
        ]
        corpus = nodeele.read_corpus(frames).select_judged_pairs()
        input_rows = corpus.input_rows.iloc[corpus.pairs["row_a"]].reindex(
            columns=["table", "severity"]
        )
        # DEMETR's baseline cases are checks on a metric, not damage that a system would do.
        is_selected = corpus.is_decisive & (input_rows["severity"] != "base").to_numpy()
        reference = corpus.pairs["references"].str[0].str.len()
        for side in "ab":
            is_truncated = (
                corpus.pairs[f"translation_{side}"].str.len() < MIN_LENGTH_RATIO * reference
            )
            is_selected &= ~(is_truncated & (corpus.pairs["genre"] == "medical")).to_numpy()
        corpus = corpus.select_pairs(is_selected)
        examples = Examples.from_corpus(
            corpus,
            extract_features(corpus.pairs, features, should_encode_tokens=False, encoder=encoder),
        )
        return cls(
            corpus, examples, pd.Series(input_rows["table"].to_numpy()[is_selected]), encoder
        )

    def select_corpora(self, *corpora: str) -> np.ndarray:
        return self.table.str.startswith(corpora).to_numpy()

    def compute_sample_weights(self, corpus_weights: dict[str, float]) -> np.ndarray:
        """Return sample weights that give each table of a corpus the same total."""
        corpus = self.table.str.split(".").str[0]
        weights = corpus.map(corpus_weights).fillna(0) / self.table.groupby(corpus).transform(
            "nunique"
        )
        weights = (weights / self.table.map(self.table.value_counts())).to_numpy()
        return weights / weights.sum()

    def compute_accuracy(self, margins: np.ndarray, corpus: str) -> float:
        credit = pd.Series((1 + self.examples.compute_agreement(margins)) / 2)[
            self.select_corpora(corpus)
        ]
        return float(credit.groupby(self.table).mean().mean())

    def save_judge(
        self, scaler: Scaler, weights: LinearWeights, accuracy: float | None, directory: Path
    ) -> None:
        layout, linear_model, corpus = scaler.layout, LinearModel(weights), self.corpus
        human_examples = self.examples[self.select_corpora(*HUMAN_LABELLED_CORPORA)]
        calibration = Calibration.fit(
            linear_model(scaler.scale_examples(human_examples), human_examples.features),
            human_examples,
        )
        tensors = create_linear_network_weights(linear_model, layout, seed=0)
        arrays = {name: np.asarray(tensor) for name, tensor in tensors.items()}
        signature = {**self.examples.features.signature, "features": "built-in"}
        provenance = Provenance(
            signature={"version": nodeele.__version__, **signature},
            language_pairs=corpus.language_pairs,
            genres=corpus.genres,
            decisive_pairs=len(corpus),
            sources=corpus.pairs["source"].nunique(),
            smote=False,
            validation_accuracy=accuracy,
            deep_layers_used=False,
            encoder=self.encoder,
            credits=[credit for name, credit in CREDITS.items() if self.select_corpora(name).any()],
        )
        scorer = OnnxScorer(
            export_onnx(layout, arrays), layout, linear_model, has_deep_layers=False
        )
        sources = np.unique(compute_source_hashes(corpus.pairs["source"].unique()))
        model = storage.StoredModel(scaler, scorer, calibration, arrays, provenance, sources, None)
        storage.save_model(model, directory)
