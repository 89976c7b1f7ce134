"""The risk check `negation`: an omitted or inserted negation.

Languages use different numbers of words for one negation, and a correct translation may replace
"not possible" with "impossible". So only an explicit negation raises the flag, and any word with
a negative sense can suppress it.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import regex

from nodeele.corpus.spans import Span
from nodeele.metrics.base import TranslationContext, create_risk_span
from nodeele.text.normalisation import map_lowercase_offsets


class _Patterns(NamedTuple):
    explicit: str
    # Phrases that contain a negation word but do not negate.
    idioms: str
    negative_sense: str


_PATTERNS = {
    "en": _Patterns(
        r"not|cannot|never|no|none|nothing|nobody|neither|nowhere|\w+n't"
        r"|(?:do|does|did|is|was|are|could|should|would|ca)nt|unable|impossible|invalid"
        r"|fail(?:s|ed)? to|prohibited|forbidden",
        r"not (?:only|just|merely)|or not|no\. ?\d|no (?:matter|doubt|wonder)|not until|unanim\w+",
        r"nor|without|non\w*|un(?!d|i[^dmn]|til)\w{3,}|und(?!er)\w+|\w{3,}less|lack\w*|absen\w+"
        r"|fail\w*|refus\w+|den(?:y|i)\w*|hardly|barely|rarely|seldom|little|few|free|only|unless"
        r"|avoid\w*|prevent\w*|prohibit\w*|forbid\w*|exclud\w+|negative|missing|instead|rather"
        r"|less|yet|at (?:least|most)|up to|m(?:ax|in)imum|poor\w*|weak\w*"
        r"|zero|stop\w*|dis(?:ag|ab|al|ap|li|sat|con|reg)\w+|ir(?:re|ra)\w+|ille\w+"
        r"|im(?:poss|prop|prob|mob|mat|prac|perf)\w+|asympt\w+"
        r"|in(?:suff|ad|app|acc|act|cap|com[^e]|con|corr|def|dep|eff|el|exp|freq|sig|val|vis|ab)\w+",
    ),
    "el": _Patterns(
        r"δεν|μην|μη|όχι|οχι|δε(?= [βγδζθλμνρσφχ])|αδύνατ[οη]ν?|απαγορεύ(?:εται|ονται)",
        r"όχι μόνο|ή (?:όχι|μη)|(?:ο|η|το|οι|τα) δε",
        r"ούτε|μήτε|ουδ\w+|χωρίς|δίχως|άνευ|καν(?:ένα\w?|είς|ενός)|καμ(?:ία|ιά)\w?|ποτέ|τίποτ[αε]"
        r"|πουθενά|καθόλου|απαγορ\w+|αδύνατ\w+|αδυνατ\w+|απουσ\w+|έλλειψ\w+|αποφ[εύυ]\w+|αρν[ήηεο]\w+"
        r"|τουλάχιστον|το πολύ|έως|μέχρι|απ[οέ]τυχ\w+|εκτός|μόνο"
        r"|άγνωστ\w+|άκυρ\w+|αβάσιμ\w+|ακατάλληλ\w+|ανεπ[αί]\w+|παράνομ\w+|στερ[εο]\w+",
    ),
    "de": _Patterns(
        r"nicht|kein(?:e[mnrs]?|s|erlei|esfalls|eswegs)?|nie|niemals|nichts|niemand\w*|weder"
        r"|nirgend\w+|unmöglich|ungültig\w*|unzulässig\w*|verboten|untersagt",
        r"nicht (?:nur|wahr)|oder nicht|un(?:bedingt|verzüglich|gefähr|mittelbar\w*|gar\w+)",
        r"nein|ohne|nicht\w+|un(?!ter|d\b|s\b|ser|i)\w{3,}|\w{3,}(?:los|frei)(?:e[mnrs]?)?|fehl\w+"
        r"|mangel\w*|kaum|wenig\w*|selten|nur|erst|mindestens|höchstens|maximal\w*|verbot\w+|untersag\w+|vermeid\w+|verhinder\w+"
        r"|\w*weiger\w+|außer|statt|anstatt|negativ\w*|ausgeschlossen|egal|sei denn|scheiter\w+",
    ),
    "fr": _Patterns(
        # A two-word negation counts once, here and in Spanish.
        r"(?:ne |n')(?:[\w'-]+ ){1,4}?(?:pas|aucune?)|aucune? (?:[\w'-]+ ){0,12}?(?:ne|n(?='))"
        r"|non pas|ne|n(?=')|non|pas|aucune?|impossible|invalides?|interdite?s?",
        r"(?:avant|moins) qu[e'] ?(?:[\w']+ ){1,4}?(?:ne|n(?='))|non seulement"
        r"|ou (?:non|pas)|n' ?importe|n'est-ce pas"
        r"|(?:ne |n')(?:[\w']+ ){1,2}pas (?:seulement|uniquement)|(?:un|le|du|au|premiers?|à) pas"
        r"|(?:ne |n')(?:(?!pas |plus |jamais |rien |aucun)[\w']+ ){1,4}qu[e']",
        r"ni|sans|jamais|rien|nul\w*|absen\w+|manqu\w+|interdi\w+|évit\w+|empêch\w+|refus\w+|peu"
        r"|au plus|maxim\w+|rarement|sauf|moins|seul\w*|négati\w+"
        r"|exclu\w*|échec|dépourvu\w*|exempt\w*|ignor\w+"
        r"|im(?:poss|prop|prob)\w+|in(?:suff|ad|app|acc|act|cap|comp|con|corr|dép|eff|chang|ut)\w+",
    ),
    "es": _Patterns(
        r"(?:no (?:\w+ ){1,4}?)?(?:nunca|jamás|tampoco|ning[uú]n[oa]?|nadie)|no|imposible"
        r"|prohibid[oa]s?",
        r"no (?:s[oó]lo|solamente|obstante)|o no",
        r"ni|sin|nada|ausen\w+|falta\w*|carec\w+|carenc\w+|prohib\w+|evit\w+|impid\w+|imped\w+"
        r"|n[ie]eg\w+|negativ\w+|poc[oa]s?|máximo|mínimo|error al|apenas"
        r"|salvo|excepto|menos|s[oó]lo|libres?|exclu\w+"
        r"|descono\w+|impos\w+|in(?:suf|ad|ap|ac|cap|comp|con|corr|dep|ef|nec|vál|út)\w+",
    ),
    "ru": _Patterns(
        r"не|нет|нельзя|невозможно|запреще\w+|запрещается",
        r"не только|тем не менее|или нет|пока (?:\w+ ){0,4}?не|чуть не",
        r"ни|ни(?:когда|кто|чего|что|как\w*|где|кого|чем)|бе[зс]\w*|не(?!сколь|котор|дел|об[хы]|рв"
        r"|фр|йр|мец|давн)\w{3,}|отсутств\w+|запре[тщ]\w+|избе[гж]\w+|отказ\w+|отриц\w+|исключ\w+"
        r"|максим\w+|миним\w+|крайней мере|меньшей мере|мало|редко|только|лишь|кроме|вместо",
    ),
    "zh": _Patterns(
        r"禁止|不|[没沒]|未|勿|[无無]法|并非|並非|(?<![\p{Han}--[请請就也可先你千万萬]])[别別]",
        r"非常|不动产|不[仅僅但过過同断斷少错錯管论論久良适適如然止]|[未][来來]|是不是|差不多|对不起|不得不"
        r"|(?P<verb>.)不(?P=verb)|有[没沒]有|不好意思|了不起|不得了|[淹沉埋出][没沒]|[没沒]收",
        r"[无無非否禁免缺拒难難莫仅僅只]|最多|至少|最少|阴性|陰性|防止|排除|失败",
    ),
}


class _Negations(NamedTuple):
    # The explicit negations, as matches in the lowercase text.
    explicit: list[regex.Match]
    # Their number, plus that of the words with a negative sense.
    total_count: int


@cache
def _compile_pattern(language: str) -> regex.Pattern:
    explicit, idioms, negative_sense = _PATTERNS[language]
    boundary = "" if language == "zh" else r"\b"
    alternatives = f"(?P<idiom>{idioms})|(?P<explicit>{explicit})|{negative_sense}"
    return regex.compile(f"(?V1){boundary}(?:{alternatives}){boundary}")


def _fold_case(text: str) -> str:
    return text.lower().replace("’", "'")


@cache
def _build_prefilter(language: str) -> Callable[[str], bool]:
    """Return a cached predicate for whether a word can start an explicit negation.

    Most segments have no negation, and cached word lookups are faster than a full-text search.
    """
    pattern = regex.compile(rf"(?V1)\b(?:{_PATTERNS[language].explicit})\b")

    @lru_cache(maxsize=1 << 17)
    def is_candidate(word: str) -> bool:
        folded = _fold_case(word)
        match = pattern.search(f"{folded} ", partial=True)
        return match is not None and match.start() < len(folded)

    return is_candidate


@lru_cache(maxsize=64)
def _has_candidate(text: str, language: str) -> bool:
    return language == "zh" or any(map(_build_prefilter(language), text.split(" ")))


@lru_cache(maxsize=64)
def _extract_negations(text: str, language: str) -> _Negations:
    matches = [m for m in _compile_pattern(language).finditer(_fold_case(text)) if not m["idiom"]]
    return _Negations([match for match in matches if match["explicit"]], len(matches))


def find_errors(context: TranslationContext) -> list[Span] | None:
    """Return the span of a negation mismatch in `context`, or None if its language is unknown."""
    language, source = context.target_language, context.source.string
    if language not in _PATTERNS:
        return None
    texts = context.translation, *context.references
    if not any(_has_candidate(text.string, language) for text in texts):
        return []
    actual, *references = (_extract_negations(text.string, language) for text in texts)
    is_lost = all(_has_more_negations(reference, actual) for reference in references)
    if not is_lost and not all(_has_more_negations(actual, reference) for reference in references):
        return []
    is_source_supported = source and context.source_language in _PATTERNS
    in_source = _extract_negations(source, context.source_language) if is_source_supported else None
    if is_lost and (not in_source or len(in_source.explicit) > len(actual.explicit)):
        index = _find_surplus_index(references[0], actual)
        offsets = 0, len(source)
        if in_source:
            # This assumes that the source has its negations in the order of the reference.
            offsets = map_lowercase_offsets(source, *in_source.explicit[: index + 1][-1].span())
        detail = f"{references[0].explicit[index][0]} lost"
        return [create_risk_span("negation", "source", offsets, detail)]
    if not is_lost and (not in_source or _has_more_negations(actual, in_source)):
        match = actual.explicit[_find_surplus_index(actual, references[0])]
        offsets = map_lowercase_offsets(context.translation.string, *match.span())
        return [create_risk_span("negation", "target", offsets, f"{match[0]} added")]
    return []


def _has_more_negations(first: _Negations, second: _Negations) -> bool:
    return len(first.explicit) > len(second.explicit) and first.total_count > second.total_count


def _find_surplus_index(first: _Negations, second: _Negations) -> int:
    """Return the index in `first.explicit` of a negation word with a lower count in `second`."""
    words, other_words = ([match[0] for match in side.explicit] for side in (first, second))
    surplus_word = next(word for word in words if words.count(word) > other_words.count(word))
    return max(index for index, word in enumerate(words) if word == surplus_word)
