import pytest

from nodeele.qe.mt.prompts import match_language_code, supports_language


@pytest.fixture(scope="module")
def nllb_codes():
    pytest.importorskip("transformers", reason="the extra `pretrained` is not installed")
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    return sorted(FAIRSEQ_LANGUAGE_CODES)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        *(("ko", "kor_Hang"), ("ko-KR", "kor_Hang"), ("sat", "sat_Beng"), ("crh", "crh_Latn")),
        *(("ps", "pbt_Arab"), ("qu", "quy_Latn"), ("ff", "fuv_Latn"), ("tw", "twi_Latn")),
        *(("fa", "pes_Arab"), ("ar", "arb_Arab"), ("zh", "zho_Hans"), ("zh-TW", "zho_Hant")),
        *(("el", "ell_Grek"), ("gr", None), ("br", None)),
    ],
)
def test_tag_matches_nllb_code(nllb_codes, tag, expected):
    assert match_language_code(tag, nllb_codes) == expected


def test_every_nllb_language_matches_its_three_letter_code(nllb_codes):
    languages = [code[:3] for code in nllb_codes]
    assert [match_language_code(tag, nllb_codes)[:3] for tag in languages] == languages


def test_macrolanguage_with_several_member_codes_is_ambiguous():
    assert match_language_code("ff", ["fuv", "fub"]) is None


@pytest.mark.parametrize(
    ("declared_languages", "included_tag", "excluded_tag"),
    [
        ("deu", "de-CH", "nl"),
        ("tvl", "tvl", "de"),
        ("zho", "yue", "ja"),
        ("hbs", "hr", "sl"),
        ("fra+ita", "it", "es"),
    ],
)
def test_declared_language_rejects_other_languages(declared_languages, included_tag, excluded_tag):
    assert supports_language(declared_languages, included_tag)
    assert not supports_language(declared_languages, excluded_tag)


@pytest.mark.parametrize("declared_languages", ["", "roa", "mul", "ROMANCE"])
def test_language_family_accepts_any_language(declared_languages):
    assert supports_language(declared_languages, "fr")
