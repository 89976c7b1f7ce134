"""Loading of pretrained models, and the only module that imports torch and transformers."""

import atexit
import gc
import hashlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.process import cap_hub_timeouts

cap_hub_timeouts()

try:
    import torch
    import transformers
except ImportError as error:
    raise InputError(
        f"Pretrained models require the extra `pretrained`: {error.name} is not installed. In "
        "a clone of nodeele, run `uv sync --inexact --extra pretrained` or "
        '`pip install ".[pretrained]"`.'
    ) from error

__all__ = ["torch", "transformers"]

# The command freezes the garbage collector to exit faster. torch imports triton, whose nanobind
# extension reports every object that is still uncollected at exit as a leak.
atexit.register(gc.unfreeze)

_TYPICAL_BATCH_ROWS = 512
_DISABLE_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
_ENVIRONMENT_LOCK = threading.Lock()


def get_default_device() -> Any:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def resolve_device(device_name: str | None) -> Any:
    """Return the torch device for `device_name`, or the best available one for None."""
    if device_name is None:
        return get_default_device()
    device = torch.device(device_name)
    if device.type == "cpu":
        return device
    available_names = ["cpu"]
    if (accelerator_type := get_default_device().type) != "cpu":
        device_count = torch.accelerator.device_count()
        available_names += [f"{accelerator_type}:{index}" for index in range(device_count)]
    if f"{device.type}:{device.index or 0}" not in available_names:
        raise InputError(
            t"The device {device_name} is not available to torch {torch.__version__}. Pass one of "
            t"the available devices as {Parameter('device')}: {', '.join(available_names)}."
        )
    return device


def get_batch_token_limit(device: Any) -> int:
    """Return the maximum token count per batch on `device`, for CPU cache or GPU throughput."""
    return 1600 if device.type == "cpu" else 12_800


def load_component(loader_class: Any, name: PathLike, **settings: Any) -> Any:
    """Load the model, tokenizer or config `name` with `loader_class`, without remote code."""
    transformers.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    directory = Path(name).expanduser()
    try:
        return loader_class.from_pretrained(
            str(directory if directory.is_dir() else name), trust_remote_code=False, **settings
        )
    # The exceptions of the hub, safetensors and tokenizers have no narrower base class.
    except Exception as error:
        raise _build_load_error(name, error) from error


def get_hub_revision(name: str) -> str:
    """Return the current commit hash of the hub model `name`."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        # The hub's client keeps each file in a directory named after its commit.
        return Path(transformers.utils.cached_file(name, "config.json")).parent.name
    except Exception as error:
        raise _build_load_error(name, error) from error


def _build_load_error(name: PathLike, error: Exception) -> InputError:
    reason = str(error).strip().split("\n")[0][:300]
    return InputError(
        f"Cannot load the model {name}. Pass its name on the Hugging Face hub, or a directory "
        f"written by save_pretrained. ({reason})"
    )


@contextmanager
def _disable_safetensors_conversion() -> Iterator[None]:
    """Disable the safetensors conversion of `.bin` weights in transformers.

    The request would send the model's name and the user's token to a conversion service. The
    environment variable is the only switch.
    """
    with _ENVIRONMENT_LOCK:
        previous_value = os.environ.get(_DISABLE_CONVERSION_VARIABLE)
        os.environ[_DISABLE_CONVERSION_VARIABLE] = "1"
        try:
            yield
        finally:
            if previous_value is None:
                del os.environ[_DISABLE_CONVERSION_VARIABLE]
            else:
                os.environ[_DISABLE_CONVERSION_VARIABLE] = previous_value


def load_network(
    loader_class: Any, name: PathLike, device_name: str | None, **settings: Any
) -> Any:
    """Load the network `name` in float32 and evaluation mode on the device `device_name`."""
    device = resolve_device(device_name)
    transformers.logging.disable_progress_bar()
    with _disable_safetensors_conversion():
        # transformers would otherwise fetch compiled kernels from the hub, and run them.
        network, loading_info = load_component(
            loader_class,
            name,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
            **settings,
        )
    # transformers would fill these in at random. Nothing here reads BERT's pooler.
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
        raise InputError(f"The checkpoint {name} is missing the weight tensor {missing_keys[0]}.")
    network = network.eval().requires_grad_(False).to(device)
    if network.device.type == "cpu" and torch.backends.mkldnn.is_available():
        for layer in network.modules():
            if type(layer) is torch.nn.Linear:
                layer.__class__ = _OneDnnLinear
    return network


def halve_precision(network: Any) -> None:
    """Convert `network` to 16-bit floats, if its device supports them natively."""
    if network.device.type != "cpu":
        network.half()
    elif _has_bfloat16():
        # The vocabulary is most of the weights, and few of its rows are ever read from the disk.
        embedding = network.get_input_embeddings()
        embedding.register_forward_hook(lambda _layer, _ids, vectors: vectors.bfloat16())
        for layer in network.modules():
            for weights in layer.parameters(recurse=False) if layer is not embedding else ():
                weights.data = weights.data.bfloat16()
            if isinstance(layer, _OneDnnLinear):
                layer.reorder_weight()


def _has_bfloat16() -> bool:
    # oneDNN also offers it on other processors, but emulated, and slower than 32 bits.
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def compute_fingerprint(network: Any) -> str:
    """Return a short SHA-256 digest of a sample of each of `network`'s tensors."""
    digest = hashlib.sha256()
    for tensor in network.parameters():
        digest.update(tensor.flatten()[:: 1 + tensor.numel() // 997].cpu().numpy().tobytes())
    return digest.hexdigest()[:8]


def pad_token_ids(
    rows: list[list[int]], padding_id: int, device: Any, width: int = 0
) -> tuple[Any, Any]:
    """Return `rows` right-padded with `padding_id` to at least `width`, and their mask."""
    width = max(width, *map(len, rows))
    ids = torch.tensor([row + [padding_id] * (width - len(row)) for row in rows], device=device)
    lengths = torch.tensor(list(map(len, rows)), device=device)
    return ids, torch.arange(width, device=device) < lengths[:, None]


class _OneDnnLinear(torch.nn.Linear):
    """A linear layer on the oneDNN backend, which is twice as fast as MKL on AMD processors."""

    reordered_weight: Any = None

    def reorder_weight(self) -> None:
        """Convert the weights to oneDNN's memory layout once, rather than at each call."""
        self.reordered_weight = torch.ops.mkldnn._reorder_linear_weight(
            self.weight, _TYPICAL_BATCH_ROWS
        )

    def forward(self, inputs: Any) -> Any:
        weight = self.weight if self.reordered_weight is None else self.reordered_weight
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, self.bias, "none", [], "")
