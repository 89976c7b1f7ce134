"""The features of a pretrained encoder, and `EncoderId`, which pins its weights.

torch is imported only when an encoder is loaded.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from nodeele.errors import InputError, Parameter
from nodeele.features import FeatureGroup
from nodeele.file_io import PathLike
from nodeele.parallel import get_client_device_name, get_device_name

if TYPE_CHECKING:
    from nodeele.features.encoder.model import Encoder

# The layers that the features use, in quarters of the encoder's depth.
LAYER_QUARTERS = (1, 2, 3, 4)
# Each value increases with the similarity of the two texts.
_MEASURES = {
    "precision": "Mean cosine of its tokens with their nearest {} token",
    "recall": "Mean cosine of the {} tokens with their nearest translation token",
    "nothing_added": "Negative log of its tokens' summed squared distances to the {}",
    "nothing_lost": "Negative log of the {} tokens' summed squared distances to it",
    "cosine": "Cosine of its mean token vector with the {}'s",
    "head_cosine": "Cosine of its start token vector with the {}'s",
    "order": "1 minus the fraction of non-monotonic steps in its token alignment to the {}",
}


def _create_group(subject: str) -> FeatureGroup:
    features = {
        f"{subject}_{measure}_{quarter}": f"{description.format(subject)}, at {quarter}/4 depth"
        for measure, description in _MEASURES.items()
        for quarter in LAYER_QUARTERS
    }
    return FeatureGroup(f"meaning_of_{subject}", None, "H", features=features)


SOURCE_GROUP = _create_group("source")
ENCODER_GROUPS = _create_group("reference"), SOURCE_GROUP
ENCODER_FEATURES = tuple(name for group in ENCODER_GROUPS for name in group.features)


@dataclass(frozen=True)
class EncoderId:
    """The identity of an encoder. The field names are keys of a stored model's manifest.

    Attributes:
        name: The name on the Hugging Face hub, or the absolute path of a directory.
        revision: The commit on the hub, or "" for a directory.
        fingerprint: A hash of the weights and the tokenizer, independent of their location.
    """

    name: str
    revision: str
    fingerprint: str

    @property
    def is_default(self) -> bool:
        return self.fingerprint == DEFAULT_ENCODER.fingerprint

    @property
    def label(self) -> str:
        if self.revision:
            return f"{self.name}@{self.revision[:8]}"
        return f"{Path(self.name).name}@{self.fingerprint}"

    def load_model(self) -> Encoder:
        """Return the encoder, or raise `InputError` if its directory is missing or has changed."""
        is_directory = Path(self.name).is_dir()
        if not self.revision and not is_directory:
            raise InputError(
                t"The judge's encoder directory {self.name} does not exist. Pass its new path to "
                t"{Parameter('encoder')}."
            )
        encoder = _load_encoder(self, get_device_name())
        # On the hub, the commit already determines the files.
        if is_directory and encoder.full_fingerprint != self.fingerprint:
            raise InputError(
                t"The weights or tokenizer of {self.name} do not match the fingerprint in the "
                t"judge. Retrain it, or pass the original directory to {Parameter('encoder')}."
            )
        return encoder

    def resolve_location(self, name: PathLike) -> EncoderId:
        """Return the ID of the copy at `name`, or raise `InputError` if its fingerprint differs."""
        if str(name) == self.name:
            return self
        if (other := identify_encoder(name)).fingerprint != self.fingerprint:
            raise InputError(
                t"The judge was trained with the encoder {self.label}, whose fingerprint differs "
                t"from that of {name}. Omit {Parameter('encoder')}, or train a judge "
                t"with that encoder."
            )
        return other


DEFAULT_ENCODER = EncoderId(
    "sentence-transformers/LaBSE", "836121a0533e5664b21c7aacc5d22951f2b8b25b", "34fcd520"
)


def identify_encoder(name: PathLike) -> EncoderId:
    """Return the `EncoderId` of `name`. A non-default encoder is loaded to fingerprint it.

    Args:
        name: `default`, a name on the Hugging Face hub, or a directory.

    Returns:
        The ID to store with a model.

    Raises:
        InputError: If `name` cannot be loaded as a BERT-style encoder.
    """
    if name in ("default", DEFAULT_ENCODER.name):
        return DEFAULT_ENCODER
    directory = Path(name).expanduser()
    if (directory / "network.onnx").is_file() and (directory / "manifest.json").is_file():
        raise InputError(
            t"{name} contains a judge, not an encoder. Pass it to {Parameter('model')}."
        )
    if not directory.is_dir() and (directory.is_absolute() or str(name).startswith(".")):
        raise InputError(f"Cannot load the encoder {name}: the directory does not exist.")
    from nodeele.pretrained import get_hub_revision

    if name != "" and directory.is_dir():
        encoder_id = EncoderId(str(directory.resolve()), "", "")
    else:
        encoder_id = EncoderId(str(name), get_hub_revision(str(name)), "")
    encoder = _load_encoder(encoder_id, get_client_device_name())
    return replace(encoder_id, fingerprint=encoder.full_fingerprint)


def _load_encoder(encoder_id: EncoderId, device_name: str | None) -> Encoder:
    mtime = max((path.stat().st_mtime_ns for path in Path(encoder_id.name).glob("*")), default=0)
    return _load_cached_encoder(encoder_id.name, encoder_id.revision, device_name, mtime)


@lru_cache(maxsize=1)
def _load_cached_encoder(name: str, revision: str, device_name: str | None, mtime: int) -> Encoder:
    """Load an encoder. `mtime` invalidates the cache when its directory changes."""
    from nodeele.features.encoder.model import Encoder

    return Encoder(name, revision or None, use_half_precision=True, device_name=device_name)
