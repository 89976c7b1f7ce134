"""A sequence-to-sequence model with forced decoding, greedy decoding and Monte Carlo dropout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np

from nodeele import pretrained
from nodeele.errors import InputError
from nodeele.file_io import PathLike
from nodeele.parallel import get_device_name
from nodeele.pretrained import get_batch_token_limit, pad_token_ids, torch, transformers
from nodeele.qe.mt.prompts import Prompt, PromptBuilder

_MODEL_TYPES = ("marian", "m2m_100", "t5", "mt5")
# T5 has no position limit, and attention's memory grows with the square of the length.
_DEFAULT_MAX_LENGTH = 1024
# Removing finished rows copies the key-value cache, so it waits for this fraction of them.
_MIN_FINISHED_FRACTION = 0.2
# A mask is a window into one long random vector. Sampling each would take a third of the time.
_MASK_POOL_SIZE = 1 << 20


class DropoutSite(NamedTuple):
    """A dropout location: the input or output of `module_name`, with probability `rate`."""

    module_name: str
    rate: float
    is_input: bool = False


def find_dropout_sites(network: Any) -> list[DropoutSite]:
    """Return the sites of `network` with a non-zero rate, in execution order."""
    config, sites = network.config, []
    for name, _ in network.named_modules():
        if config.model_type in ("t5", "mt5"):
            if name in ("encoder.block.0", "decoder.block.0"):
                sites.append(DropoutSite(name, config.dropout_rate, is_input=True))
            elif name.endswith((".dropout", "coder.final_layer_norm")) and "coder.dr" not in name:
                sites.append(DropoutSite(name, config.dropout_rate))
        elif name.endswith(".layers.0"):
            sites.append(DropoutSite(name, config.dropout, is_input=True))
        elif name.endswith((".out_proj", ".fc2")):
            if name.endswith(".fc2"):
                sites.append(DropoutSite(name, config.activation_dropout, is_input=True))
            sites.append(DropoutSite(name, config.dropout))
    return [site for site in sites if site.rate]


class DropoutMasks:
    """Dropout masks that depend only on the seed, the site, the pass and the token position."""

    def __init__(self, seed: int, pass_count: int, max_length: int, device: Any) -> None:
        self._seed, self._shape, self._device = seed, (pass_count, max_length), device
        # The float64 samples stay in numpy, because MPS devices have no such type.
        self._samples = np.random.default_rng(seed).random(2 * _MASK_POOL_SIZE)
        self._pools: dict[float, Any] = {}
        self._offsets: dict[DropoutSite, Any] = {}

    def get_mask(self, site: DropoutSite, passes: Any, start: int, length: int, width: int) -> Any:
        """Return the mask of `site`, of shape (len(passes), length, width), at offset `start`."""
        if site not in self._offsets:
            site_seed = [self._seed, crc32(site.module_name.encode()), site.is_input]
            offsets = np.random.default_rng(site_seed).integers(_MASK_POOL_SIZE, size=self._shape)
            self._offsets[site] = torch.from_numpy(offsets).to(self._device)
        if site.rate not in self._pools:
            is_active = torch.from_numpy(self._samples >= site.rate)
            self._pools[site.rate] = (is_active.float() / (1 - site.rate)).to(self._device)
        row_offsets = self._offsets[site][passes, start : start + length]
        windows = self._pools[site.rate].unfold(0, width, 1)
        return windows.index_select(0, row_offsets.flatten()).view(*row_offsets.shape, width)


class MonteCarloDropout:
    """Forward hooks that apply `DropoutMasks` while the network stays in inference mode.

    They mask the training dropout sites, except attention dropout and LayerDrop. A score thus
    does not depend on its batch, and all translations of a source share the masks.
    """

    def __init__(self, network: Any) -> None:
        self.sites = find_dropout_sites(network)
        self._state: tuple[DropoutMasks, Any, int] | None = None
        for site in self.sites:
            module = network.get_submodule(site.module_name)
            if site.is_input:
                module.register_forward_pre_hook(partial(self._mask_input, site))
            else:
                module.register_forward_hook(partial(self._mask_output, site))

    @contextmanager
    def use_masks(self, masks: DropoutMasks | None, passes: Any, start: int = 0) -> Iterator[None]:
        """Enable `masks`, unless None, for rows of `passes` whose first position is `start`."""
        self._state = None if masks is None else (masks, passes, start)
        try:
            yield
        finally:
            self._state = None

    def _mask_input(self, site: DropoutSite, module: Any, inputs: tuple[Any, ...]) -> Any:
        return self._mask_output(site, module, inputs, inputs[0]), *inputs[1:]

    def _mask_output(self, site: DropoutSite, module: Any, inputs: Any, output: Any) -> Any:
        if self._state is None:
            return output
        masks, passes, start = self._state
        return masks.get_mask(site, passes, start, *output.shape[1:]).mul_(output)


@dataclass(frozen=True)
class EncodedSources:
    """The encoder's output, with a row for each source and pass."""

    states: Any
    attention_mask: Any
    passes: Any
    # None if dropout is off.
    dropout_masks: DropoutMasks | None

    def select_rows(self, rows: Any, should_trim: bool = True) -> Self:
        """Return the subset `rows`. If `should_trim`, remove positions that are only padding."""
        mask = self.attention_mask[rows]
        width = int(mask.sum(dim=1).max()) if should_trim else None
        states, passes = self.states[rows, :width], self.passes[rows]
        return replace(self, states=states, attention_mask=mask[:, :width], passes=passes)


class ForcedDecoding(NamedTuple):
    """The forced-decoding output for one translation. With dropout, only `logprobs` is set."""

    # By token, including the end-of-sentence token.
    logprobs: np.ndarray
    entropies: np.ndarray
    # By layer and head: the cross-attention entropy, averaged over the tokens.
    attention_entropies: np.ndarray
    # By token, if requested: the last decoder state, concatenated with the token's embedding.
    vectors: np.ndarray


class TranslationModel:
    """A Marian, M2M100, NLLB or T5 model, loaded by its hub `name` or from a directory."""

    def __init__(self, name: PathLike, device_name: str | None = None) -> None:
        self.name = str(name)
        config = pretrained.load_component(transformers.AutoConfig, name)
        if config.model_type not in _MODEL_TYPES:
            raise InputError(
                f"{name} has the unsupported model_type {config.model_type}. Pass a translation "
                "model of the Marian (OPUS-MT), M2M100, NLLB or T5 family."
            )
        self.tokenizer = pretrained.load_component(transformers.AutoTokenizer, name)
        self.prompts = PromptBuilder(self.name, config, self.tokenizer)
        self.max_length = getattr(config, "max_position_embeddings", _DEFAULT_MAX_LENGTH)
        self.network = pretrained.load_network(
            transformers.AutoModelForSeq2SeqLM, name, device_name, attn_implementation="eager"
        )
        self.config, self.device = self.network.config, self.network.device
        self.fingerprint = pretrained.compute_fingerprint(self.network)
        self.dropout = MonteCarloDropout(self.network)
        self.batch_token_limit = get_batch_token_limit(self.device)

    def __reduce__(self) -> tuple[Any, tuple[str, str, str | None]]:
        """Pickle the name and the fingerprint, so that a worker loads the weights itself."""
        directory = Path(self.name).expanduser()
        name = str(directory.resolve()) if directory.is_dir() else self.name
        return _load_worker_model, (name, self.fingerprint, get_device_name())

    @property
    def attention_shape(self) -> tuple[int, int]:
        """The number of decoder layers, and of attention heads in each."""
        if hasattr(self.config, "decoder_layers"):
            return self.config.decoder_layers, self.config.decoder_attention_heads
        return self.config.num_decoder_layers, self.config.num_heads

    def tokenise_sources(self, texts: Sequence[str], prompt: Prompt) -> list[list[int]]:
        rows = self.tokenise_texts([prompt.prefix + text for text in texts], is_target=False)
        return [[*prompt.source_ids, *row] for row in rows]

    def tokenise_texts(self, texts: list[str], is_target: bool) -> list[list[int]]:
        """Return the token ids of each of `texts`, followed by the end-of-sentence id."""
        rows = self.prompts.tokenise_texts(texts, is_target)
        end_id, unknown_id = self.config.eos_token_id, self.tokenizer.unk_token_id
        # A literal "</s>" or "<pad>" in a text must not act as a control token.
        control_ids = {end_id, self.config.pad_token_id}
        return [[*(unknown_id if i in control_ids else i for i in row), end_id] for row in rows]

    def get_start_ids(self, prompt: Prompt) -> list[int]:
        """Return the unscored decoder prefix IDs for `prompt`."""
        return [self.config.decoder_start_token_id, *prompt.target_ids]

    @torch.inference_mode()
    def encode_sources(
        self, sources: list[list[int]], passes: list[int], masks: DropoutMasks | None
    ) -> EncodedSources:
        """Encode each of `sources` with the `masks` of its item in `passes`."""
        ids, mask = pad_token_ids(sources, self.config.pad_token_id, self.device)
        pass_indices = torch.tensor(passes, device=self.device)
        batch_size, states = max(1, self.batch_token_limit // ids.shape[1]), []
        for start in range(0, len(ids), batch_size):
            rows = slice(start, start + batch_size)
            with self.dropout.use_masks(masks, pass_indices[rows]):
                states.append(self.network.get_encoder()(ids[rows], mask[rows]).last_hidden_state)
        return EncodedSources(torch.cat(states), mask, pass_indices, masks)

    @torch.inference_mode()
    def score_targets(
        self,
        sources: EncodedSources,
        start_ids: list[int],
        targets: list[list[int]],
        should_return_vectors: bool = False,
    ) -> list[ForcedDecoding]:
        """Force-decode each of `targets` against the same row of `sources`."""
        is_dropout_off, pad_id = sources.dropout_masks is None, self.config.pad_token_id
        ids, mask = pad_token_ids(targets, pad_id, self.device)
        shifted_targets = [start_ids + target[:-1] for target in targets]
        input_ids, _ = pad_token_ids(shifted_targets, pad_id, self.device)
        output = self._run_decoder(
            sources, input_ids, use_cache=False, output_attentions=is_dropout_off
        )
        states, token_ids = output.last_hidden_state[:, len(start_ids) - 1 :][mask], ids[mask]
        logprobs, entropies, vectors = [], [], []
        for rows, logits in self._iterate_logits(states):
            distribution = logits.log_softmax(dim=1)
            logprobs.append(distribution.gather(1, token_ids[rows, None])[:, 0])
            if is_dropout_off:
                entropies.append(-distribution.exp().mul_(distribution).sum(dim=1))
        attention = empty_arrays = [np.zeros(0)] * len(ids)
        if is_dropout_off:
            by_layer = [torch.special.entr(layer).sum(dim=3) for layer in output.cross_attentions]
            by_token = torch.stack(by_layer, dim=1)[..., len(start_ids) - 1 :]
            token_weights = mask / mask.sum(dim=1, keepdim=True)
            attention = (by_token * token_weights[:, None, None]).sum(dim=3).cpu().numpy()
        if should_return_vectors:
            vectors.append(torch.hstack([states, self.network.lm_head.weight[token_ids]]))
        ends = np.cumsum(list(map(len, targets)))[:-1]
        logprobs, entropies, vectors = (
            np.split(torch.cat(parts).cpu().numpy(), ends) if parts else empty_arrays
            for parts in (logprobs, entropies, vectors)
        )
        return list(map(ForcedDecoding, logprobs, entropies, attention, vectors, strict=True))

    @torch.inference_mode()
    def translate_sources(self, sources: EncodedSources, start_ids: list[int]) -> list[str]:
        """Decode each row of `sources` greedily, to at most 2 * source length + 10 tokens."""
        source_lengths, pad_id = sources.attention_mask.sum(dim=1), self.config.pad_token_id
        limits = (2 * source_lengths + 10).clamp(max=self.max_length - len(start_ids))
        output_ids = torch.full((len(limits), int(limits.max())), pad_id, device=self.device)
        rows = torch.arange(len(limits), device=self.device)
        input_ids = torch.tensor([start_ids] * len(rows), device=self.device)
        is_active, cache, position = torch.ones_like(rows, dtype=torch.bool), None, 0
        for step in range(output_ids.shape[1]):
            output = self._run_decoder(sources, input_ids, position, use_cache=True, cache=cache)
            cache, position = output.cache, position + input_ids.shape[1]
            next_ids = []
            for _, logits in self._iterate_logits(output.last_hidden_state[:, -1]):
                logits[:, pad_id] = -torch.inf
                next_ids.append(logits.max(dim=1).indices)
            input_ids = torch.cat(next_ids)[:, None]
            output_ids[rows[is_active], step] = input_ids[is_active, 0]
            is_active &= (input_ids[:, 0] != self.config.eos_token_id) & (step + 1 < limits[rows])
            active = is_active.nonzero()[:, 0]
            if not len(active):
                break
            if len(active) <= (1 - _MIN_FINISHED_FRACTION) * len(rows):
                cache.batch_select_indices(active)
                rows, input_ids, is_active = rows[active], input_ids[active], is_active[active]
                # The cached cross-attention keys have the sources' original width.
                sources = sources.select_rows(active, should_trim=False)
        return self.tokenizer.batch_decode(output_ids.tolist(), skip_special_tokens=True)

    def _run_decoder(
        self, sources: EncodedSources, input_ids: Any, position: int = 0, **options: Any
    ) -> Any:
        with self.dropout.use_masks(sources.dropout_masks, sources.passes, position):
            return self.network.get_decoder()(
                input_ids=input_ids,
                encoder_hidden_states=sources.states,
                encoder_attention_mask=sources.attention_mask,
                **options,
            )

    def _iterate_logits(self, states: Any) -> Iterator[tuple[slice, Any]]:
        """Yield the logits of `states` in chunks of rows, to bound memory use."""
        if getattr(self.config, "scale_decoder_outputs", False):
            states = states * self.config.d_model**-0.5
        bias = getattr(self.network, "final_logits_bias", None)
        chunk_size = max(1, self.batch_token_limit // 8)
        for start in range(0, len(states), chunk_size):
            rows = slice(start, start + chunk_size)
            logits = self.network.lm_head(states[rows].contiguous())
            yield rows, logits if bias is None else logits.add_(bias)


def _load_worker_model(
    name: str, expected_fingerprint: str, device_name: str | None
) -> TranslationModel:
    model = TranslationModel(name, device_name)
    if model.fingerprint != expected_fingerprint:
        raise InputError(
            f"The weights of {name} have the fingerprint {model.fingerprint} on a worker, but "
            f"{expected_fingerprint} on the client."
        )
    return model
