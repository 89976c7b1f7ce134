"""The only import of TensorFlow and Keras, which suppresses their start-up logging."""

import os
from contextlib import suppress
from importlib import metadata
from platform import python_version

from nodeele.errors import InputError

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN logs a message regardless of the log level, and the compiled step does not use it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def _describe_import_failure(error: Exception) -> str:
    """Return a message with the cause of `error`, the installed versions and a repair command."""
    versions = dict.fromkeys(("tensorflow", "keras", "numpy"), "not installed")
    for name in versions:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    version_list = ", ".join(f"{name} {version}" for name, version in versions.items())
    cause = str(error).strip().partition("\n")[0]
    return (
        f"Training a network requires TensorFlow, which cannot be imported "
        f"({type(error).__name__}: {cause}). Found: Python {python_version()}, {version_list}. "
        "To install compatible versions, run `uv sync --inexact` or `pip install .` in a "
        "clone of nodeele. Only training commands require TensorFlow."
    )


# Keras reads the variable once, on import, so the caller's value is restored afterwards.
_caller_backend = os.environ.get("KERAS_BACKEND")
os.environ["KERAS_BACKEND"] = "tensorflow"
try:
    # TensorFlow comes first, so that its own failure is the one reported.
    import tensorflow as tf  # isort: skip
    import keras
# An incompatible NumPy raises AttributeError, and an incompatible protobuf its own class.
except Exception as error:
    raise InputError(_describe_import_failure(error)) from error
finally:
    if _caller_backend is None:
        del os.environ["KERAS_BACKEND"]
    else:
        os.environ["KERAS_BACKEND"] = _caller_backend

if keras.backend.backend() != "tensorflow":
    raise InputError(
        f"Keras is already imported with the backend {keras.backend.backend()}, but training "
        "requires tensorflow. Set KERAS_BACKEND=tensorflow before Keras is imported."
    )

__all__ = ["keras", "tf"]
