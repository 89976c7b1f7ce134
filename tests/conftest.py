"""Fixtures for all tests. Under pytest-xdist, each worker builds its own session fixtures."""

import os
import tarfile
from functools import cache
from pathlib import Path

import pytest

import nodeele
from nodeele.cli.main import main
from nodeele.features.encoder import DEFAULT_ENCODER
from nodeele.process import cap_hub_timeouts
from support import make_pairs_table, make_word_order_table

# Some tests import transformers before `nodeele.pretrained` does.
cap_hub_timeouts()
# xdist workers share the cores, so idle OpenMP threads must sleep and not spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache(tmp_path_factory):
    """Set NODEELE_CACHE to a temporary directory, which is distinct for each xdist worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODEELE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("NODEELE_CACHE_MB", raising=False)
        yield


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of public test data, or skip the test if NODEELE_DATA is unset."""
    if not os.environ.get("NODEELE_DATA"):
        pytest.skip("NODEELE_DATA is not set to the directory of public judgments")
    return Path(os.environ["NODEELE_DATA"]).resolve()


@pytest.fixture(scope="session")
def judge():
    return nodeele.train(make_pairs_table())


@pytest.fixture(scope="session")
def order_judge():
    """Return a judge trained on word order alone, so that its LSTM determines each prediction."""
    return nodeele.train(make_word_order_table(300))


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a string, or a DataFrame as TSV, to a file in `tmp_path`."""

    def write_file(content, name="table.tsv", encoding="utf-8"):
        if not isinstance(content, str):
            content = content.to_csv(sep="\t", index=False)
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command in-process and returns (status, stdout, stderr)."""

    def run_command(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """Return a function that maps a model family to the directory of a tiny random model."""
    pytest.importorskip("transformers", reason="the extra `pretrained` is not installed")
    from tiny_models import build_tiny_model

    return cache(lambda family: build_tiny_model(family, tmp_path_factory.mktemp(family)))


def download_model(name, revision=None):
    """Download the weights of `name` and return `name`, or skip the test if that fails.

    huggingface_hub locks each file in its cache, so concurrent workers download it once.
    """
    pytest.importorskip("transformers", reason="the extra `pretrained` is not installed")
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors", revision=revision)
    except OSError as error:
        pytest.skip(f"the download of {name} failed: {error}")
    return name


@pytest.fixture(scope="session")
def t5_small(data_directory):
    return download_model("google-t5/t5-small")


@pytest.fixture(scope="session")
def minilm(data_directory):
    return download_model("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")


@pytest.fixture(scope="session")
def labse(data_directory):
    return download_model(DEFAULT_ENCODER.name, DEFAULT_ENCODER.revision)


@pytest.fixture(scope="session")
def mlqe_directory(data_directory, tmp_path_factory):
    """Return a directory with the extracted contents of MLQE's published archives."""
    directory = tmp_path_factory.mktemp("mlqe")
    for path in data_directory.glob("data/published/facebookresearch/mlqe/*/data/*.tar.gz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory
