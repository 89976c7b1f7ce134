"""Language codes and task prefixes for each family of translation models."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import langcodes
from langcodes.data_dicts import MACROLANGUAGES
from langcodes.registry_parser import parse_registry

from nodeele.corpus.identity import format_name_list
from nodeele.errors import InputError, Parameter

_MULTILINGUAL_MODEL = "facebook/m2m100_418M"
_LANGUAGE_TOKEN = r"__([a-z]{2,3})__|([a-z]{3}_[A-Z][a-z]{3})"
_TARGET_LANGUAGE_TOKEN = r">>(\w+)<<|<2([a-z]{2,3}(?:_\w+)?)>"
# These tolerate a name or a formula in another script.
_MAX_UNKNOWN_FRACTION, _MAX_UNKNOWN_COUNT = 0.05, 20
# The langcodes distance between a language and its regional variants.
_MAX_VARIANT_DISTANCE = 9
# M2M100's code for Northern Sotho is not in ISO 639, and langcodes normalises Twi to Akan.
_CODE_OVERRIDES = {"nso": "ns", "tw": "twi_Latn", "twi": "twi_Latn"}


class Prompt(NamedTuple):
    """The text prefix of each source, and the token ids that precede sources and translations."""

    prefix: str = ""
    source_ids: Sequence[int] = ()
    target_ids: Sequence[int] = ()


class PromptBuilder:
    """Builds a model's `Prompt` for a language pair, and rejects unsupported languages."""

    def __init__(self, model_name: str, config: Any, tokenizer: Any) -> None:
        self._model_name, self._config, self._tokenizer = model_name, config, tokenizer
        self._is_marian = config.model_type == "marian"
        # M2M100 stores its language codes outside its vocabulary.
        self._token_ids = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})

    def build_prompt(self, language_pair: str, prefix: str | None) -> Prompt:
        """Return the prompt for `language_pair`. `prefix` replaces the model's task prefix."""
        if self._config.model_type == "m2m_100":
            tokens = self._find_language_tokens(_LANGUAGE_TOKEN)
            tags = self._split_language_pair(language_pair)
            source_id, target_id = (self._token_ids[self._select_token(t, tokens)] for t in tags)
            return Prompt(prefix or "", [source_id], [target_id])
        if prefix is not None:
            return Prompt(prefix)
        if self._is_marian and language_pair:
            self._require_declared_languages(language_pair)
        if tokens := self._find_language_tokens(_TARGET_LANGUAGE_TOKEN):
            _, target_tag = self._split_language_pair(language_pair)
            return Prompt(self._select_token(target_tag, tokens) + " ")
        return Prompt("" if self._is_marian else self._get_task_prefix(language_pair))

    def tokenise_texts(self, texts: list[str], is_target: bool) -> list[list[int]]:
        """Return the ids of `texts` without special tokens. Only Marian has a target tokeniser."""
        keyword = "text_target" if is_target and self._is_marian else "text"
        return self._tokenizer(**{keyword: texts}, add_special_tokens=False)["input_ids"]

    def require_known_letters(self, texts: Iterable[str], column_name: str) -> None:
        """Raise `InputError` if the out-of-vocabulary letter rate of `texts` is too high."""
        counts = Counter({c: n for c, n in Counter("".join(texts)).items() if c.isalpha()})
        if not counts:
            return
        letter_ids = self.tokenise_texts(list(counts), is_target=column_name != "source")
        is_unknown = [self._tokenizer.unk_token_id in ids for ids in letter_ids]
        unknown = Counter(dict(compress(counts.items(), is_unknown)))
        unknown_count, total = unknown.total(), counts.total()
        if unknown_count > min(total / 2, max(_MAX_UNKNOWN_COUNT, total * _MAX_UNKNOWN_FRACTION)):
            examples = format_name_list([letter for letter, _ in unknown.most_common()])
            raise InputError(
                f"The tokenizer of {self._model_name} cannot represent {unknown_count / total:.0%} "
                f"of the letters of the {column_name}s ({examples}). Use a model that supports the "
                f"language, such as {_MULTILINGUAL_MODEL}."
            )

    def _find_language_tokens(self, pattern: str) -> dict[str, str]:
        """Return the vocabulary's tokens that match `pattern`, by language code."""
        matches = filter(None, map(re.compile(pattern).fullmatch, self._token_ids))
        return {match[1] or match[2]: match[0] for match in sorted(matches, key=lambda m: m[0])}

    def _split_language_pair(self, language_pair: str) -> list[str]:
        if not language_pair:
            raise InputError(
                t"{self._model_name} requires a language pair. Pass one, as in "
                t"{Parameter('language_pair', 'en-de')}, or add a column lp to the table."
            )
        return language_pair.split("-", 1)

    def _select_token(self, tag: str, tokens_by_code: dict[str, str]) -> str:
        if (code := match_language_code(tag, list(tokens_by_code))) is None:
            raise InputError(
                f"{self._model_name} has no code for the language {tag}. Tags denote languages, "
                f"not countries: Greek is el. Its codes are: {' '.join(tokens_by_code)[:600]}"
            )
        return tokens_by_code[code]

    def _require_declared_languages(self, language_pair: str) -> None:
        source, target = self._tokenizer.source_lang, self._tokenizer.target_lang
        source_tag, target_tag = self._split_language_pair(language_pair)
        if not supports_language(source, source_tag) or not supports_language(target, target_tag):
            raise InputError(
                f"{self._model_name} translates {source}-{target}, but the language pair is "
                f"{language_pair}."
            )

    def _get_task_prefix(self, language_pair: str) -> str:
        tasks = getattr(self._config, "task_specific_params", None) or {}
        prefixes = {
            name.removeprefix("translation_").replace("_to_", "-"): settings["prefix"]
            for name, settings in tasks.items()
            if name.startswith("translation_")
        }
        pair = "-".join(tag.split("-")[0] for tag in self._split_language_pair(language_pair))
        if pair not in prefixes:
            raise InputError(
                t"{self._model_name} translates {', '.join(prefixes) or 'no declared pair'}, but "
                t"the language pair is {pair}. Use a model that supports it, such as "
                t"{_MULTILINGUAL_MODEL}. If this model does, pass its task prefix as "
                t'{Parameter("prefix")}, such as "translate English to Dutch: ".'
            )
        return prefixes[pair]


def match_language_code(tag: str, codes: Sequence[str]) -> str | None:
    """Return the item of `codes` that denotes the language `tag`, or None."""
    bare_tag = tag.split("-")[0]
    for exact_code in (tag, _CODE_OVERRIDES.get(bare_tag)):
        if exact_code in codes:
            return exact_code
    if not langcodes.tag_is_valid(bare_tag):
        return None
    languages = {code: _normalise_language(code) for code in codes if langcodes.tag_is_valid(code)}
    for desired in (tag, bare_tag):
        if code := langcodes.closest_supported_match(desired, [*languages], _MAX_VARIANT_DISTANCE):
            return code
    # A unique code matches in any script (ko: kor_Hang), and for its macrolanguage (ps: pbt_Arab).
    language = _normalise_language(bare_tag)
    script_variants = [code for code in languages if languages[code] == language]
    members = [code for code in languages if MACROLANGUAGES.get(languages[code]) == language]
    candidates = script_variants or members
    return candidates[0] if len(candidates) == 1 else None


def supports_language(declared_languages: str | None, tag: str) -> bool:
    """Return False if a Marian tokenizer's `source_lang` or `target_lang` excludes `tag`.

    `declared_languages` is a code or several joined by "+". A language family (grk, ROMANCE) or
    an unregistered code excludes nothing, because its members are unknown.
    """
    codes = (declared_languages or "").split("+")
    if not all(map(_is_single_language, codes)):
        return True
    languages = filter(None, (tag, MACROLANGUAGES.get(_normalise_language(tag))))
    return any(match_language_code(language, [code]) for language in languages for code in codes)


def _normalise_language(tag: str) -> str:
    """Return the shortest code of the language subtag: `ell_Grek` becomes `el`."""
    return langcodes.Language.get(tag).language or ""


def _is_single_language(code: str) -> bool:
    return (
        re.fullmatch(r"[a-z]{2,3}([-_]\w+)?", code) is not None
        and langcodes.tag_is_valid(code)
        and _normalise_language(code) not in _load_collective_codes()
    )


@cache
def _load_collective_codes() -> frozenset[str]:
    """Return the IANA registry's codes for language families, and special ones such as `mul`."""
    scopes = ("collection", "special")
    return frozenset(entry["Subtag"] for entry in parse_registry() if entry.get("Scope") in scopes)
