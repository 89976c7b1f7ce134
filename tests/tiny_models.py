"""Builders of tiny models with random weights, whose tokenizers cover English and Greek."""

import io
import json

import pandas as pd
import sentencepiece
import torch
import transformers

from support import JUDGED_PATH

_SAMPLE_TABLE = pd.read_csv(JUDGED_PATH, sep="\t")
_LATIN_TEXTS = [*_SAMPLE_TABLE["source"], "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ:"]
_ALL_TEXTS = [*_LATIN_TEXTS, *_SAMPLE_TABLE["translation_a"], *_SAMPLE_TABLE["translation_b"]]
_SEQ2SEQ_CONFIG = {
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "max_position_embeddings": 160,
    "init_std": 0.3,
    "attention_dropout": 0.3,
    "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0,
}


def _train_sentencepiece(directory, texts):
    """Write pieces.spm to `directory`, and return its non-special pieces with their scores."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=400,
        character_coverage=1,
        minloglevel=2,
    )
    (directory / "pieces.spm").write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [(processor.id_to_piece(i), processor.get_score(i)) for i in range(3, len(processor))]


def _index_tokens(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _write_vocabulary(directory, tokens):
    (directory / "pieces.json").write_text(json.dumps(_index_tokens(tokens)))
    return str(directory / "pieces.json")


def _build_marian(directory, language_codes):
    pieces = dict(_train_sentencepiece(directory, _ALL_TEXTS))
    tokens = ["</s>", "<unk>", *language_codes, *pieces, "<pad>"]
    spm_path = str(directory / "pieces.spm")
    tokenizer = transformers.MarianTokenizer(
        spm_path,
        spm_path,
        _write_vocabulary(directory, tokens),
        source_lang="en",
        target_lang="grk" if language_codes else "el",
    )
    pad_id = len(tokens) - 1
    special_ids = {"eos_token_id": 0, "pad_token_id": pad_id, "decoder_start_token_id": pad_id}
    config = transformers.MarianConfig(vocab_size=len(tokens), **special_ids, **_SEQ2SEQ_CONFIG)
    model = transformers.MarianMTModel(config)
    model.final_logits_bias.normal_()
    # Raise the EOS logit, so that some translations end before the maximum length.
    model.final_logits_bias[0, 0] = 4
    return tokenizer, model


def _build_m2m100(directory, is_nllb):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *dict(_train_sentencepiece(directory, _ALL_TEXTS))]
    if is_nllb:
        letters = _index_tokens(token for token in tokens if len(token) == 1 or "<" in token)
        tokenizer = transformers.NllbTokenizer(letters, [])
    else:
        spm_path = str(directory / "pieces.spm")
        tokenizer = transformers.M2M100Tokenizer(_write_vocabulary(directory, tokens), spm_path)
    # The additional ids are for the language tokens.
    vocabulary_size = len(tokens) + 210
    config = transformers.M2M100Config(
        vocab_size=vocabulary_size, activation_dropout=0.2, **_SEQ2SEQ_CONFIG
    )
    return tokenizer, transformers.M2M100ForConditionalGeneration(config)


def _build_t5(directory, texts, **config_overrides):
    pieces = _train_sentencepiece(directory, texts)
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces]
    tokenizer = transformers.T5Tokenizer(vocabulary, extra_ids=0)
    task_parameters = {"translation_en_to_el": {"prefix": "translate English to Greek: "}}
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=len(vocabulary),
        decoder_start_token_id=0,
        task_specific_params=task_parameters,
        **sizes,
        **config_overrides,
    )
    return tokenizer, transformers.T5ForConditionalGeneration(config)


def _build_bert(directory, layer_count=1):
    letters = sorted(set("".join(_ALL_TEXTS)) - {" "})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    tokenizer = transformers.BertTokenizer(_index_tokens(tokens))
    sizes = {"hidden_size": 16, "num_hidden_layers": layer_count, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokens), intermediate_size=16, max_position_embeddings=34, **sizes
    )
    return tokenizer, transformers.BertModel(config)


def build_tiny_model(family, directory):
    """Save the tokenizer and model of `family` under `directory`, and return their path."""
    torch.manual_seed(0)
    tokenizer, model = {
        "marian": lambda: _build_marian(directory, []),
        "marian-many": lambda: _build_marian(directory, [">>ell<<", ">>grc<<"]),
        "m2m100": lambda: _build_m2m100(directory, is_nllb=False),
        "nllb": lambda: _build_m2m100(directory, is_nllb=True),
        "t5": lambda: _build_t5(directory, _ALL_TEXTS),
        "t5-gated": lambda: _build_t5(
            directory, _ALL_TEXTS, feed_forward_proj="gated-gelu", tie_word_embeddings=False
        ),
        "t5-latin": lambda: _build_t5(directory, _LATIN_TEXTS),
        "t5-certain": lambda: _build_t5(directory, _ALL_TEXTS, dropout_rate=0.0),
        "bert": lambda: _build_bert(directory),
        "bert-deep": lambda: _build_bert(directory, layer_count=4),
    }[family]()
    tokenizer.save_pretrained(directory / "model")
    model.save_pretrained(directory / "model")
    return directory / "model"
