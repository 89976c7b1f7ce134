"""Parsing of language pairs such as `en-el` and `en-zh-CN`."""

import re

from nodeele.errors import InputError, Parameter

_LANGUAGE_PAIR = re.compile(
    r"([a-z]{2,3})[-_]([a-z]{2,3})(?:[-_]([a-z]{4}))?(?:[-_]([a-z]{2}|\d{3}))?", re.IGNORECASE
)


def describe_missing_language_pair() -> str:
    """Return the note for input that has no language pair."""
    return (
        "Text with no language pair is split into words by its script, and not stemmed. "
        f"Pass one as in {Parameter('language_pair', 'en-el')}, or give a table an lp column."
    )


def parse_language_pair(text: str) -> str:
    """Return the canonical form of the language pair `text`.

    Args:
        text: Two language tags in any letter case, such as `en_ZH_cn`.

    Returns:
        The tags in BCP 47 letter case, joined by hyphens, such as `en-zh-CN`.

    Raises:
        InputError: If `text` is not two language tags, or the source tag has a region.
    """
    match = _LANGUAGE_PAIR.fullmatch(text.strip())
    # In `zh-CN-en` the region belongs to the source, and the pattern would take CN as the target.
    if not match or (match[2].isupper() and (match[4] or "").islower()):
        raise InputError(
            f"{text!r} is not a language pair. Pass two language tags, as in en-el; "
            "only the target tag may have a script or region subtag, as in en-zh-CN."
        )
    source, target, script, region = match.groups("")
    return "-".join(filter(None, [source.lower(), target.lower(), script.title(), region.upper()]))


def strip_language_variant(language_pair: str) -> str:
    """Return `language_pair` without script and region subtags: `en-zh-CN` becomes `en-zh`."""
    return "-".join(language_pair.split("-")[:2])


def get_source_language(language_pair: str) -> str:
    """Return the source tag of `language_pair`, or "" if `language_pair` is empty."""
    return language_pair.split("-")[0]


def get_target_language(language_pair: str) -> str:
    """Return the primary target tag of `language_pair`, or "" if `language_pair` is empty."""
    return language_pair.split("-")[1] if language_pair else ""
