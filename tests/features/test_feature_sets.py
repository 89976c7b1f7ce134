import pytest

from nodeele import InputError, feature_table
from nodeele.features.encoder import ENCODER_GROUPS
from nodeele.features.feature_sets import (
    FEATURE_SET_DIRECTORY,
    GROUP_BY_FEATURE,
    GROUPS,
    RISK_GROUPS,
    list_built_in_sets,
    load_feature_set,
    render_catalogue,
)
from support import make_pairs_table


def test_catalogue_file_matches_rendered_catalogue():
    content = (FEATURE_SET_DIRECTORY / "CATALOGUE.md").read_text(encoding="utf-8")
    assert content == render_catalogue() + "\n"


def test_feature_and_group_names_are_unambiguous():
    assert len(GROUP_BY_FEATURE) == sum(len(group.features) for group in GROUPS)
    assert all([g.name] == list(g.features) for g in GROUPS if g.name in GROUP_BY_FEATURE)


def test_paper_set_assigns_source_features_and_metrics_to_matrix_h():
    names = load_feature_set("paper").features
    source_names = {name for name in names if name.startswith("source_")}
    hidden_names = {name for name in names if GROUP_BY_FEATURE[name].matrix == "H"}
    assert hidden_names == source_names | {"bleu", "meteor", "wer"}


def test_built_in_sets_contain_expected_groups():
    assert list_built_in_sets() == ["default", "legal", "medical", "metrics", "paper"]
    default = set(load_feature_set("default").features)
    for name in ("legal", "medical"):
        added = set(load_feature_set(name).features) - default
        assert {"number_risk", "negation_risk", "term_risk"} < added
    omitted_groups = {GROUP_BY_FEATURE[name].name for name in GROUP_BY_FEATURE.keys() - default}
    assert omitted_groups == {"source_vocabulary", *(g.name for g in RISK_GROUPS + ENCODER_GROUPS)}


def test_risk_features_exclude_flag_only_checks():
    checks = "number", "negation", "untranslated", "empty", "markup", "term"
    assert [group.name for group in RISK_GROUPS] == [f"{check}_risk" for check in checks]


def test_custom_set_applies_extends_include_and_exclude(write_file):
    content = 'extends = "metrics"\ninclude = ["words"]\nexclude = ["wer", "meteor"]'
    table = feature_table(make_pairs_table(2), features=write_file(content, "custom.toml"))
    assert list(table.columns[7:]) == ["words_a", "words_b", "bleu_a", "bleu_b", "chrf_a", "chrf_b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('include = ["meteors"]', "Did you mean meteor"),
        ('include = "chrf"', "include must be a list of names"),
        ('includes = ["chrf"]', "includes is not"),
        ('include = ["source_length"]', "no translation feature"),
        ('extends = "custom"', "extends must be"),
        ("include = [", "not valid TOML"),
    ],
)
def test_load_feature_set_rejects_invalid_file(write_file, content, message):
    with pytest.raises(InputError, match=message):
        load_feature_set(write_file(content, "custom.toml"))


def test_load_feature_set_lists_built_in_names_for_unknown_name():
    with pytest.raises(InputError, match="default, legal, medical, metrics, paper"):
        load_feature_set("legal-ish")
