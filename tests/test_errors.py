"""Rendering of structured errors."""

import pickle

from nodeele.errors import PARAMETER_FORMATTER, InputError, Parameter


def test_error_renders_parameters_with_active_formatter_after_pickling():
    hint = t"Pass {Parameter('force', True)}."
    error = pickle.loads(pickle.dumps(InputError(t"{Parameter('folds')} is {1000:,}. {hint}")))
    assert error.parameters == ["folds", "force"]
    assert str(error) == "`folds` is 1,000. Pass force=True."
    with PARAMETER_FORMATTER.set(lambda parameter: f"<{parameter.name}>"):
        assert str(error) == "<folds> is 1,000. Pass <force>."


def test_error_keeps_braces_and_escapes_control_characters_in_values():
    heading = "{force}\x1b[2J"
    assert str(InputError(t"Unknown column {heading}.")) == r"Unknown column {force}\x1b[2J."
