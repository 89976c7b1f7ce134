"""Inference with a pretrained encoder, and greedy token matching on its hidden states."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import batched
from math import ceil
from typing import Any, Self

import numpy as np

from nodeele import pretrained
from nodeele.errors import InputError
from nodeele.file_io import PathLike
from nodeele.pretrained import load_component, load_network, pad_token_ids, torch, transformers
from nodeele.progress import Progress, ProgressCounter

# The last layer of a frozen encoder is specialised to its pretraining task, so several are pooled.
_POOLED_LAYER_COUNT = 4
# The middle quarters encode the most about word choice and style.
_POOLED_QUARTERS = slice(1, 3)
_MAX_WINDOW_SIZE = 512
_PADDING_MULTIPLE = 4
_TOKENIZER_PROBE = "Häuser, Ελλάδα, 中文 12"
_MATCH_BLOCK_SIZE = 512
_DISTANCE_EPSILON, _MAX_ALIGNMENT_STEP, _LENGTH_SMOOTHING = 0.05, 2, 3


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states of one text.

    Attributes:
        vectors: A tensor of shape (layers, tokens, dimensions).
        is_special: Whether each token is a special token that the tokenizer added.
        window_starts: The index of the first token of each window.
    """

    vectors: Any
    is_special: np.ndarray
    window_starts: list[int]


class Encoder:
    """A BERT-style encoder. It splits a text that exceeds its window size into several windows.

    Args:
        name: A name on the Hugging Face hub, or a directory.
        revision: The commit on the hub.
        use_half_precision: Whether to run in 16 bits where the device supports it.
        device_name: A torch device, or None for the default.

    Raises:
        InputError: If `name` cannot be loaded, is not an encoder, or has no tokenizer.
    """

    def __init__(
        self,
        name: PathLike,
        revision: str | None = None,
        use_half_precision: bool = False,
        device_name: str | None = None,
    ) -> None:
        self._name = name
        if load_component(transformers.AutoConfig, name, revision=revision).is_encoder_decoder:
            raise InputError(f"{name} is an encoder-decoder model, not a BERT-style encoder.")
        self._tokenizer = load_component(transformers.AutoTokenizer, name, revision=revision)
        if self._tokenizer.pad_token_id is None or not self._tokenizer("")["input_ids"]:
            raise InputError(
                f"{name} is not a BERT-style encoder: it has no start or padding token."
            )
        # transformers creates an empty tokenizer for a directory that has none.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise InputError(f"{name} has no tokenizer files. Save them in that directory.")
        self._network = load_network(transformers.AutoModel, name, device_name, revision=revision)
        self.fingerprint = pretrained.compute_fingerprint(self._network)
        if use_half_precision:
            pretrained.halve_precision(self._network)
        # RoBERTa's position IDs start at 2.
        config = self._network.config
        position_count = getattr(config, "max_position_embeddings", _MAX_WINDOW_SIZE + 2) - 2
        self._window_size = min(_MAX_WINDOW_SIZE, position_count, self._tokenizer.model_max_length)

    @property
    def full_fingerprint(self) -> str:
        """A hash of the weights, the tokenizer and the window size."""
        probe_ids = self._tokenizer(_TOKENIZER_PROBE)["input_ids"]
        settings = self.fingerprint, self._window_size, len(self._tokenizer), probe_ids
        return sha256(repr(settings).encode()).hexdigest()[:8]

    @torch.inference_mode()
    def compute_token_vectors(self, texts: Sequence[str], progress: Progress) -> list[np.ndarray]:
        """Return the float16 token vectors of each of `texts`, averaged over the last layers."""
        distinct_texts = sorted(set(texts))
        windows, _, window_indices = self._split_windows(distinct_texts)
        vectors: dict[int, np.ndarray] = {}
        counter = ProgressCounter("Encoding", len(windows), progress)
        for batch, layers in self._run_batches(windows):
            states = torch.stack(layers[1:][-_POOLED_LAYER_COUNT:]).mean(dim=0).half().cpu().numpy()
            vectors |= {i: row[: len(windows[i])] for i, row in zip(batch, states, strict=True)}
            counter.add_steps(len(batch))
        vectors_by_text = {
            text: np.vstack([vectors.pop(index) for index in indices])
            for text, indices in zip(distinct_texts, window_indices, strict=True)
        }
        return [vectors_by_text[text] for text in texts]

    @torch.inference_mode()
    def compute_hidden_states(
        self, texts: Sequence[str], quarters: Sequence[int]
    ) -> list[HiddenStates]:
        """Return the hidden states of `texts` at the relative layer depths `quarters` / 4."""
        if not texts:
            return []
        windows, special_masks, window_indices = self._split_windows(texts)
        vectors: dict[int, Any] = {}
        for batch, layers in self._run_batches(windows):
            states = torch.stack([layers[ceil((len(layers) - 1) * q / 4)] for q in quarters], 1)
            if not states.isfinite().all():
                raise InputError(f"The encoder {self._name} returns NaN or infinite hidden states.")
            vectors |= {i: row[:, : len(windows[i])] for i, row in zip(batch, states, strict=True)}
        return [
            HiddenStates(
                torch.cat([vectors.pop(index) for index in indices], dim=1),
                np.concatenate([special_masks[index] for index in indices]).astype(bool),
                np.cumsum([0, *(len(windows[index]) for index in indices[:-1])]).tolist(),
            )
            for indices in window_indices
        ]

    def _split_windows(self, texts: Sequence[str]) -> tuple[list[list[int]], ...]:
        """Return each window's token IDs and special-token mask, and each text's window indices."""
        encoding = self._tokenizer(
            list(texts),
            truncation=True,
            max_length=self._window_size,
            return_overflowing_tokens=True,
            return_special_tokens_mask=True,
        )
        window_indices: list[list[int]] = [[] for _ in texts]
        for window_index, text_index in enumerate(encoding["overflow_to_sample_mapping"]):
            window_indices[text_index].append(window_index)
        return encoding["input_ids"], encoding["special_tokens_mask"], window_indices

    def _run_batches(self, windows: list[list[int]]) -> Iterator[tuple[Sequence[int], Any]]:
        """Yield the indices of each batch of `windows`, with the hidden states of all layers.

        A window's padded width depends only on its length, so that the other windows of its
        batch cannot change its floating-point rounding.
        """
        device, indices_by_width = self._network.device, defaultdict(list)
        for index, window in enumerate(windows):
            width = min(self._window_size, len(window) + -len(window) % _PADDING_MULTIPLE)
            indices_by_width[width].append(index)
        for width, indices in sorted(indices_by_width.items(), reverse=True):
            batch_size = max(1, pretrained.get_batch_token_limit(device) // width)
            for batch in batched(indices, batch_size, strict=False):
                rows = [windows[index] for index in batch]
                ids, mask = pad_token_ids(rows, self._tokenizer.pad_token_id, device, width)
                yield batch, self._network(ids, mask, output_hidden_states=True).hidden_states


@dataclass(frozen=True)
class UnitVectors:
    """A text's L2-normalised vectors by layer: token vectors, mean vector, start-token vector."""

    tokens: Any
    mean: Any
    start_token: Any

    @classmethod
    def from_states(cls, states: HiddenStates) -> Self:
        vectors = states.vectors.float()
        # An empty text has only special tokens.
        tokens = vectors if states.is_special.all() else vectors[:, ~states.is_special]
        tensors = tokens, tokens.mean(1), vectors[:, states.window_starts].mean(1)
        return cls(*(torch.nn.functional.normalize(tensor, dim=-1) for tensor in tensors))


def compute_match_features(
    translation: UnitVectors, source: UnitVectors, references: Sequence[UnitVectors]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of `ENCODER_FEATURES`, and the pooled vector of `translation`."""
    maxima = np.max([_match_tokens(translation, reference) for reference in references], axis=0)
    vector = translation.tokens[_POOLED_QUARTERS].mean((0, 1)).cpu().numpy()
    return np.concatenate([maxima, _match_tokens(translation, source)]), vector


def _match_tokens(translation: UnitVectors, other: UnitVectors) -> np.ndarray:
    """Return one feature group's values, by greedy matching of `translation` with `other`."""
    blocks = []
    for tokens in translation.tokens.split(_MATCH_BLOCK_SIZE, dim=1):
        cosines = tokens @ other.tokens.mT
        blocks.append([tensor.cpu().numpy() for tensor in (*cosines.max(2), cosines.amax(1))])
    row_maxima, alignments, column_maxima = zip(*blocks, strict=True)
    maxima = np.hstack(row_maxima), np.max(column_maxima, axis=0)
    is_jump = abs(np.diff(np.hstack(alignments)) - 1) > _MAX_ALIGNMENT_STEP
    return np.concatenate(
        [
            *(values.mean(axis=1) for values in maxima),
            *(-np.log(_DISTANCE_EPSILON + np.square(1 - values).sum(axis=1)) for values in maxima),
            (translation.mean * other.mean).sum(1).cpu().numpy(),
            (translation.start_token * other.start_token).sum(1).cpu().numpy(),
            1 - is_jump.sum(axis=1) / (is_jump.shape[1] + _LENGTH_SMOOTHING),
        ]
    )
