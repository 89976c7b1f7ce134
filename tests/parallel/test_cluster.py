"""A real Dask scheduler and two workers, each in a separate process, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import pandas as pd
import pytest

import nodeele
from nodeele import InputError, parallel
from nodeele.parallel import ExecutionMode, local
from support import (
    JUDGED_PATH,
    UNJUDGED_PATH,
    make_pairs_table,
    make_scored_table,
    make_word_order_table,
)

distributed = pytest.importorskip("distributed", reason="the extra `dask` is not installed")
pytestmark = pytest.mark.filterwarnings("ignore::nodeele.InputWarning")


class Cluster:
    def __init__(self, directory):
        self._directory, self._processes = directory, []
        file = ["--scheduler-file", directory / "scheduler.json"]
        self.scheduler = self._start_node("scheduler", "--port", "0", *file)
        self.client = distributed.Client(scheduler_file=file[1], timeout=60, set_as_default=False)
        self.address = self.client.scheduler.address

    def _start_node(self, role, *options):
        local_only = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", role, *local_only, *options]
        # By default Dask retries a dead worker for 30 seconds.
        env = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
        process = subprocess.Popen(command, cwd=self._directory, env=env, stderr=subprocess.DEVNULL)
        self._processes.append(process)
        return self._processes[-1]

    @property
    def workers(self):
        return [process for process in self._processes[1:] if process.poll() is None]

    def start_missing_workers(self):
        while len(self.workers) < 2:
            self._start_node("worker", self.address, "--no-nanny", "--nthreads", "2")
        self.client.wait_for_workers(2, timeout=60)

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    monkeypatch.setattr(parallel, "_CHARACTERS_PER_TASK", 2000)
    shared_cluster.start_missing_workers()
    return shared_cluster


def run_on_cluster(cluster, compute_result):
    """Return `compute_result()` on `cluster`, and fail if any task runs locally."""
    with pytest.MonkeyPatch.context() as patch, nodeele.workers(scheduler=cluster.address):
        patch.delattr(local, "map_items")
        return compute_result()


def test_worker_blas_libraries_are_single_threaded_from_first_task(cluster):
    script = "__import__('scipy.linalg') and __import__('threadpoolctl').threadpool_info()"
    (pools,) = run_on_cluster(
        cluster, lambda: list(parallel.run_tasks(eval, [script], ExecutionMode.THREAD))
    )
    assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} == {1}


def test_tasks_are_distributed_to_all_workers(cluster):
    run_sleeping_tasks = partial(
        parallel.run_tasks, eval, ["__import__('time').sleep(.1) or __import__('os').getpid()"] * 20
    )
    worker_pids = run_on_cluster(cluster, lambda: set(run_sleeping_tasks(ExecutionMode.PROCESS)))
    assert worker_pids == {worker.pid for worker in cluster.workers}


@pytest.mark.parametrize(
    "compute_result",
    [
        lambda: nodeele.feature_table(make_scored_table()).to_csv(),
        lambda: nodeele.load().predict(UNJUDGED_PATH).to_csv(),
        lambda: nodeele.compare(JUDGED_PATH, glossary={"tablet": "δισκίο"}).to_dict(),
        lambda: nodeele.cross_validate(JUDGED_PATH, models="nodeele,svm,rf,logistic").to_dict(),
        lambda: nodeele.cross_validate(make_word_order_table(160), 2).predictions.to_csv(),
    ],
    ids=["features", "predict", "compare", "cv", "cv with trained networks"],
)
def test_cluster_results_equal_local_results(cluster, compute_result):
    assert run_on_cluster(cluster, compute_result) == compute_result()


def test_cv_command_output_files_equal_local_output_files(cluster, run_cli, tmp_path):
    arguments = ["cv", JUDGED_PATH, "--models", "nodeele,logistic", "--json", "-", "--predictions"]
    local_result = run_cli(*arguments, tmp_path / "here.tsv")
    assert local_result[0] == 0
    assert (
        run_cli(*arguments, tmp_path / "there.tsv", "--scheduler", cluster.address) == local_result
    )
    assert (tmp_path / "here.tsv").read_bytes() == (tmp_path / "there.tsv").read_bytes()


@pytest.mark.parametrize("stage", ["Features", "Training and testing"])
def test_killed_worker_does_not_change_predictions(cluster, stage):
    killed_worker, assigned_keys = cluster.workers[0], []

    def kill_worker(name, completed_count, total):
        if name == stage and completed_count and killed_worker.poll() is None:
            (address,) = (
                a for a, pid in cluster.client.run(os.getpid).items() if pid == killed_worker.pid
            )
            killed_worker.send_signal(signal.SIGSTOP)
            assigned_keys.extend(
                [*cluster.client.processing()[address], *cluster.client.has_what()[address]]
            )
            killed_worker.kill()
            killed_worker.wait()

    compute_result = partial(nodeele.cross_validate, make_pairs_table(600), models="svm,logistic")
    report = run_on_cluster(cluster, partial(compute_result, progress=kill_worker))
    assert any(key.startswith("_run_worker_task") for key in assigned_keys)
    assert len(cluster.workers) == 1
    assert report.predictions.equals(compute_result().predictions)


def test_cluster_qe_scores_equal_local_scores(cluster, get_tiny_model, monkeypatch):
    table = pd.read_csv(JUDGED_PATH, sep="\t")[:20].rename(columns={"translation_a": "translation"})
    table = table[["lp", "source", "translation"]]
    compute_result = partial(
        nodeele.qe_score, table, mt_model=get_tiny_model("marian"), passes=3, head="2,3"
    )
    expected = compute_result()
    monkeypatch.delattr("nodeele.qe.mt.inference.JobRunner.score_jobs")
    pd.testing.assert_frame_equal(run_on_cluster(cluster, compute_result), expected, rtol=1e-4)


def test_cluster_encoder_features_equal_local_features(
    cluster, get_tiny_model, monkeypatch, tmp_path
):
    compute_result = partial(
        nodeele.feature_table, JUDGED_PATH, encoder=get_tiny_model("bert-deep")
    )
    monkeypatch.setenv("NODEELE_CACHE", str(tmp_path / "here"))
    expected = compute_result()
    monkeypatch.setenv("NODEELE_CACHE", str(tmp_path / "there"))
    monkeypatch.delattr("nodeele.features.encoder.model.Encoder.compute_hidden_states")
    pd.testing.assert_frame_equal(run_on_cluster(cluster, compute_result), expected, atol=1e-5)


def test_keyboard_interrupt_cancels_running_and_pending_tasks(cluster):
    polling_script = (
        "import time; from nodeele.parallel.local import raise_if_cancelled\n"
        "for _ in range(600): raise_if_cancelled(); time.sleep(0.1)"
    )

    def count_active_tasks():
        return sum(cluster.client.run(lambda dask_worker: len(dask_worker.active_keys)).values())

    def wait_until(condition):
        return any(condition() or time.sleep(0.1) for _ in range(200))

    with nodeele.workers(scheduler=cluster.address):
        results = parallel.run_tasks(exec, ["pass", *[polling_script] * 3], ExecutionMode.PROCESS)
        next(results)
        assert wait_until(count_active_tasks)
        with pytest.raises(KeyboardInterrupt):
            results.throw(KeyboardInterrupt)
        assert wait_until(lambda: not count_active_tasks())


def test_worker_input_error_has_worker_prefix(cluster):
    with pytest.raises(InputError, match=r"Task failed on a Dask worker: .*nowhere"):
        run_on_cluster(
            cluster,
            lambda: list(parallel.run_tasks(nodeele.load, ["nowhere"], ExecutionMode.EXCLUSIVE)),
        )


def test_version_mismatch_is_rejected(cluster, monkeypatch):
    monkeypatch.setattr("nodeele.parallel.cluster.__version__", "0.0.1")
    with pytest.raises(InputError, match=f"runs nodeele version {nodeele.__version__}. Install"):
        run_on_cluster(cluster, list)


def test_no_workers_or_lost_scheduler_raises_connection_error(tmp_path, monkeypatch):
    monkeypatch.setattr("nodeele.parallel.cluster._NO_WORKER_TIMEOUT_SECONDS", 1)
    cluster = Cluster(tmp_path)
    try:
        with pytest.raises(ConnectionError, match="has 0 workers"):
            run_on_cluster(cluster, partial(nodeele.feature_table, JUDGED_PATH))
        cluster.client.close()
        compute_result = partial(
            nodeele.feature_table, JUDGED_PATH, progress=lambda *_: cluster.scheduler.kill()
        )
        with pytest.raises(ConnectionError, match="was lost"):
            run_on_cluster(cluster, compute_result)
    finally:
        cluster.close()


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{port}", "", "smoke://127.0.0.1:{port}"])
def test_unreachable_scheduler_exits_with_status_2(run_cli, tmp_path, monkeypatch, address):
    monkeypatch.setattr("nodeele.parallel.cluster._CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = address.format(port=silent.getsockname()[1])
        status, _, message = run_cli(
            "features", JUDGED_PATH, "-o", tmp_path / "f", "--scheduler", address
        )
    assert status == 2
    assert "Cannot connect to Dask scheduler" in message
    assert not (tmp_path / "f").exists()
