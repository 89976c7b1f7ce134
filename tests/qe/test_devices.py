"""Device selection and model loading, for every kind of pretrained model."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import nodeele
from nodeele import InputError, parallel
from nodeele.parallel import ExecutionMode
from support import JUDGED_PATH

TABLE = pd.DataFrame({"lp": "en-el", "source": ["The dose."], "translation": ["Η δόση."]})
ABSENT_DEVICE = "cuda:63"


class PicklingCluster:
    """Runs each task as a worker does: unpickled, in a thread with no context variables."""

    def map_items(self, job, items, is_exclusive):
        pickled_job = pickle.dumps(job)
        with ThreadPoolExecutor(1) as pool:
            return pool.map(lambda item: pickle.loads(pickled_job)(item), items)


def score_with_model(get_tiny_model):
    return nodeele.qe_score(TABLE, mt_model=get_tiny_model("t5"), scores="tp")


def encode_features(get_tiny_model):
    return nodeele.feature_table(
        pd.read_csv(JUDGED_PATH, sep="\t").head(2), encoder=get_tiny_model("bert")
    )


def make_estimator_model_loader(kind, family):
    from nodeele.qe.estimators.inputs import InputBuilder, InputSpec

    return lambda get_tiny_model: InputBuilder(InputSpec(kind, [], str(get_tiny_model(family))))


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:01", "", "meta", 0])
def test_unknown_device_is_rejected(device):
    with (
        pytest.raises(InputError, match="`device` must be cpu, cuda"),
        nodeele.workers(device=device),
    ):
        pass


def test_device_name_propagates_to_threads_and_is_reset_afterwards():
    with nodeele.workers(device="CUDA:1"):
        device_names = list(
            parallel.run_tasks(lambda _: parallel.get_device_name(), [0, 1], ExecutionMode.THREAD)
        )
    assert (device_names, parallel.get_device_name()) == (["cuda:1"] * 2, None)


@pytest.mark.parametrize(
    "use_model",
    [
        score_with_model,
        encode_features,
        make_estimator_model_loader("birnn", "bert"),
        make_estimator_model_loader("predest", "t5"),
    ],
)
def test_absent_device_is_rejected_after_loading_on_another_device(get_tiny_model, use_model):
    with nodeele.workers(device="cpu"):
        use_model(get_tiny_model)
    expected_message = f"{ABSENT_DEVICE} is not available .* `device`: cpu"
    with pytest.raises(InputError, match=expected_message), nodeele.workers(device=ABSENT_DEVICE):
        use_model(get_tiny_model)


@pytest.mark.parametrize("use_model", [score_with_model, encode_features])
def test_only_cluster_workers_need_the_device(get_tiny_model, monkeypatch, use_model):
    get_tiny_model("t5")
    from nodeele import pretrained

    requests = []

    def record_request(device_name):
        requests.append((device_name, threading.current_thread() is threading.main_thread()))
        return pretrained.torch.device("cpu")

    monkeypatch.setattr(pretrained, "resolve_device", record_request)
    monkeypatch.setenv("NODEELE_CACHE_MB", "0")
    with parallel._CLUSTER.set(PicklingCluster()), nodeele.workers(device="cuda:1"):
        use_model(get_tiny_model)
    assert set(requests) - {("cpu", True)} == {("cuda:1", False)}


def test_no_tensor_operation_uses_float64(get_tiny_model, monkeypatch):
    """MPS devices have no float64."""
    model_directories = [get_tiny_model(family) for family in ("marian", "nllb", "t5")]
    get_tiny_model("bert")
    import torch
    from torch.overrides import TorchFunctionMode

    dtypes = set()

    class RecordDtypes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.update(value.dtype for value in (*args, result) if torch.is_tensor(value))
            return result

    monkeypatch.setenv("NODEELE_CACHE_MB", "0")
    with RecordDtypes():
        for model_directory in model_directories:
            nodeele.qe_score(TABLE, mt_model=model_directory, passes=2)
        encode_features(get_tiny_model)
    assert torch.float32 in dtypes and torch.float64 not in dtypes


def test_bin_only_hub_model_starts_no_conversion(get_tiny_model, tmp_path, monkeypatch):
    model_directory = get_tiny_model("bert")
    from transformers import modeling_utils

    from nodeele.pretrained import load_network, torch, transformers

    original = transformers.BertModel.from_pretrained(model_directory)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    conversions = []

    def get_hub_file(_name, filename, **_options):
        return str(tmp_path / filename) if (tmp_path / filename).exists() else None

    def wait_for_conversions():
        for thread in threading.enumerate():
            if thread.name == "Thread-auto_conversion":
                thread.join()
        return conversions

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "cached_file", get_hub_file)
    monkeypatch.setattr(modeling_utils, "has_file", get_hub_file)
    monkeypatch.setattr(modeling_utils, "auto_conversion", lambda n, **_: conversions.append(n))
    options = {"config": original.config, "local_files_only": True}

    loaded = load_network(transformers.BertModel, "example/bin-only", "cpu", **options)
    assert all(map(torch.equal, loaded.parameters(), original.parameters(), strict=True))
    assert wait_for_conversions() == [] and "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
    # The control: transformers' default does start one.
    transformers.BertModel.from_pretrained("example/bin-only", **options)
    assert wait_for_conversions() == ["example/bin-only"]


def test_command_exits_without_leak_report(get_tiny_model, write_file, tmp_path):
    command = [sys.executable, "-m", "nodeele", "qe", "score", write_file(TABLE), "--scores", "tp"]
    command += [
        "--mt-model",
        get_tiny_model("t5"),
        "--device",
        "cpu",
        "-o",
        tmp_path / "scored.tsv",
    ]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " ".join(stderr.split()).endswith("on cpu.")
