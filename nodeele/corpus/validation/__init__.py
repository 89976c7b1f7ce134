"""Input checks for misaligned, swapped, mislabelled and circular columns, and their results."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nodeele.errors import InputWarning, reject_input_mismatches

# A warning is attributed to the first caller outside this package.
_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"


@dataclass(frozen=True)
class Finding:
    # Names the file, the line, the cause and the correction.
    message: str
    # A mismatch stops a command unless it is allowed. Any other finding is a warning.
    is_mismatch: bool = True


def enforce_findings(findings: Iterable[Finding], allow_input_mismatch: bool) -> tuple[str, ...]:
    """Raise `InputError` on a mismatch unless `allow_input_mismatch`, or return all messages."""
    ordered = sorted(findings, key=lambda finding: not finding.is_mismatch)
    reject_input_mismatches([f.message for f in ordered if f.is_mismatch], allow_input_mismatch)
    return tuple(dict.fromkeys(finding.message for finding in ordered))


def emit_warnings(messages: Iterable[str]) -> None:
    """Issue each of `messages` as an `InputWarning`, for a function that returns no report."""
    for message in messages:
        warnings.warn(message, InputWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))
