"""Structured errors and warnings about user input.

Library code refers to an option with `Parameter`. It renders as a Python keyword unless the
command line has installed its own formatter, which renders the flag.
"""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from string.templatelib import Template, convert
from typing import NamedTuple

# All but tab and line feed, and the overrides that reverse the direction of a line.
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


class Parameter(NamedTuple):
    """A reference to an option in a message.

    Attributes:
        name: The Python keyword, such as `lower_is_better`.
        value: An example value. It is True for a switch, and None to name the option alone.
    """

    name: str
    value: object = None

    def __str__(self) -> str:
        return PARAMETER_FORMATTER.get()(self)


def _format_keyword(parameter: Parameter) -> str:
    name, value = parameter
    return f"`{name}`" if value is None else f"{name}={value!r}"


PARAMETER_FORMATTER: ContextVar[Callable[[Parameter], str]] = ContextVar(
    "parameter_formatter", default=_format_keyword
)


def escape_control_characters(text: str) -> str:
    """Return `text` with terminal control characters replaced by escapes such as `\\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class _StructuredMessage(Exception):
    """A message that stores the `Parameter` objects of a template string until it is rendered.

    An exception from a worker process therefore renders for the caller's interface.
    """

    def __init__(self, *parts: str | Parameter | Template) -> None:
        super().__init__(*(item for part in parts for item in _flatten_part(part)))

    @property
    def parameters(self) -> list[str]:
        """The names of the `Parameter` objects in the message."""
        return [part.name for part in self.args if isinstance(part, Parameter)]

    def __str__(self) -> str:
        # Messages quote names and headings from user files.
        return escape_control_characters("".join(map(str, self.args)))


def _flatten_part(part: str | Parameter | Template) -> list[str | Parameter]:
    if not isinstance(part, Template):
        return [part]
    items: list[str | Parameter] = []
    for item in part:
        if isinstance(item, str):
            items.append(item)
        elif isinstance(item.value, Parameter | Template):
            items += _flatten_part(item.value)
        else:
            items.append(format(convert(item.value, item.conversion), item.format_spec))
    return items


class InputError(_StructuredMessage, ValueError):
    """An input file or option is invalid. The message states the cause and the fix."""


class InputWarning(_StructuredMessage, UserWarning):
    """A warning about input that is valid but may bias the result."""


def reject_input_mismatches(mismatches: Sequence[str], allow_input_mismatch: bool) -> None:
    """Raise `InputError` with the first of `mismatches`, unless `allow_input_mismatch` is set."""
    if mismatches and not allow_input_mismatch:
        override = Parameter("allow_input_mismatch", True)
        raise InputError(t"{mismatches[0]} To override this check, pass {override}.")


def require_choice(parameter_name: str, value: str, choices: Sequence[str]) -> None:
    """Raise `InputError` if `value` of the option `parameter_name` is not in `choices`."""
    if value not in choices:
        raise InputError(t"{Parameter(parameter_name)} takes {', '.join(choices)}, not {value!r}.")
