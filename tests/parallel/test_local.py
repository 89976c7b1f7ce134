"""Local task execution in threads and worker processes."""

import inspect
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import CancelledError
from functools import partial
from operator import call
from types import SimpleNamespace

import joblib
import pandas as pd
import psutil
import pytest
from threadpoolctl import threadpool_info

import nodeele
from nodeele import parallel
from nodeele.errors import PARAMETER_FORMATTER, Parameter
from nodeele.parallel import ExecutionMode, local
from support import JUDGED_PATH, make_pairs_table, make_scored_table, run_logistic_cv


@pytest.fixture(autouse=True)
def _three_core_machine(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda **_: 3)
    yield
    local.release_processes()


@pytest.fixture
def started_executors(monkeypatch):
    """Lower the text size for worker processes, and record each executor that is created."""
    started, start = [], local._create_executor
    monkeypatch.setattr(parallel, "_MIN_CHARACTERS_PER_PROCESS", 1)
    monkeypatch.setattr(parallel, "_CHARACTERS_PER_TASK", 2000)
    monkeypatch.setattr(local, "_create_executor", lambda: started.append(1) or start())
    return started


@pytest.mark.parametrize(("jobs", "expected"), [(None, 3), (-1, 3), (1, 1), (2, 2), (64, 3)])
def test_concurrency_equals_jobs_capped_at_core_count(jobs, expected):
    barrier = threading.Barrier(expected, timeout=30)

    def run_task(_):
        barrier.wait()
        return threading.get_ident(), max(pool["num_threads"] for pool in threadpool_info())

    with nodeele.workers(jobs):
        threads, inner = zip(
            *parallel.run_tasks(run_task, range(6), ExecutionMode.THREAD), strict=True
        )
    assert len(set(threads)) == expected
    assert set(inner) == {1}


@pytest.mark.parametrize(("available_bytes", "expected"), [(10**12, 3), (500_000_000, 2), (0, 1)])
def test_fold_concurrency_is_limited_by_available_memory(monkeypatch, available_bytes, expected):
    counts, run = [], local.map_items
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=available_bytes)
    )
    monkeypatch.setattr(
        local, "map_items", lambda *arguments: counts.append(arguments[-1]) or run(*arguments)
    )
    run_logistic_cv(make_pairs_table(40))
    assert counts == [expected]


def test_workers_restores_thread_environment_variables(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    before = dict(os.environ)
    with nodeele.workers(2):
        assert os.environ["OMP_NUM_THREADS"] == os.environ["OPENBLAS_NUM_THREADS"] == "2"
    assert dict(os.environ) == before


@pytest.mark.parametrize("jobs", ["0", "-2"])
def test_invalid_jobs_value_is_rejected(run_cli, jobs):
    status, _, message = run_cli("cv", JUDGED_PATH, "--jobs", jobs)
    assert status == 2
    assert "--jobs must be a positive integer" in message


@pytest.mark.parametrize(
    "compute_result",
    [
        lambda: nodeele.feature_table(make_scored_table()).to_csv(),
        lambda: nodeele.compare(JUDGED_PATH, glossary={"tablet": "δισκίο"}).to_dict(),
        lambda: nodeele.cross_validate(
            JUDGED_PATH, 3, models="nodeele,svm,rf"
        ).predictions.to_csv(),
    ],
    ids=["features", "compare", "cv"],
)
def test_multiprocess_results_equal_single_core_results(started_executors, compute_result):
    with nodeele.workers(1):
        expected = compute_result()
    assert not started_executors
    assert compute_result() == expected
    assert 0 < len(started_executors) <= 3


def test_threads_inherit_parameter_formatter():
    with PARAMETER_FORMATTER.set(lambda parameter: parameter.name.upper()):
        messages = list(parallel.run_tasks(str, [Parameter("jobs")] * 3, ExecutionMode.THREAD))
    assert messages == ["JOBS"] * 3


def test_task_exception_cancels_running_tasks():
    started, stopped = threading.Event(), threading.Event()

    def run_task(should_fail):
        if should_fail:
            started.wait(10)
            raise KeyboardInterrupt
        started.set()
        try:
            for _ in range(1000):
                local.raise_if_cancelled()
                stopped.wait(0.01)
        except CancelledError:
            stopped.set()

    with pytest.raises(KeyboardInterrupt):
        list(parallel.run_tasks(run_task, [True, False], ExecutionMode.THREAD))
    assert stopped.wait(10)


def call_in_worker_process(run_task, item):
    """Return `run_task(item)` from a worker process, while a first task occupies this one."""
    calls = [partial(time.sleep, 0.3), partial(run_task, item)]
    return list(local.map_items(call, calls, [False, True], 2))[1]


def test_killed_worker_raises_if_busy_and_is_replaced_if_idle():
    with pytest.raises(ChildProcessError, match="a lower `jobs`"):
        call_in_worker_process(os._exit, 1)
    worker = psutil.Process(call_in_worker_process(call, os.getpid))
    worker.kill()
    while not local._IDLE_EXECUTORS[0]._flags.broken:
        time.sleep(0.01)
    assert call_in_worker_process(call, os.getpid) not in (worker.pid, os.getpid())


def test_worker_blocks_sigint_and_forked_child_spawns_new_workers():
    script = f"""
import os, signal, sys, time
from functools import partial
from operator import call
from nodeele.parallel import local
{inspect.getsource(call_in_worker_process)}
get_blocked_signals = partial(signal.pthread_sigmask, signal.SIG_BLOCK)
assert signal.SIGINT in call_in_worker_process(get_blocked_signals, [])
if not (child := os.fork()):
    signal.alarm(30)
    print(call_in_worker_process(abs, -7), flush=True)
    local.release_processes()
    os._exit(0)
os.waitpid(child, 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "7\n", result.stderr


def test_overlapping_runs_restore_warning_hook_and_thread_limits():
    def get_process_state():
        return warnings._showwarnmsg_impl, [pool["num_threads"] for pool in threadpool_info()]

    before, runs = (
        get_process_state(),
        [parallel.run_tasks(abs, [1, 2], ExecutionMode.THREAD) for _ in range(2)],
    )
    assert [next(results) for results in runs] == [1, 1]
    assert [list(results) for results in runs] == [[2], [2]]
    assert get_process_state() == before


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core starts no worker process")
@pytest.mark.parametrize("command", [["features", "-o"], ["cv", "--predictions"], ["train", "-o"]])
def test_sigint_leaves_no_output_traceback_or_child_process(write_file, tmp_path, command):
    table = make_pairs_table(600)
    table = pd.concat(table.assign(source=table["source"] + f" {n}") for n in range(30))
    (output_directory := tmp_path / "out").mkdir()
    name, flag = command
    process = psutil.Popen(
        [
            sys.executable,
            "-m",
            "nodeele",
            name,
            write_file(table),
            flag,
            output_directory / "result",
        ],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    # Two of them only track resources.
    while process.poll() is None and len(process.children()) < 3:
        time.sleep(0.02)
    children = process.children()
    # A terminal signals the whole group.
    os.killpg(process.pid, signal.SIGINT)
    _, message = process.communicate(timeout=60)
    assert (process.returncode, message) == (130, "Interrupted.\n")
    assert list(output_directory.iterdir()) == []
    _, alive = psutil.wait_procs(children, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def build_worker_script(body):
    return f"""
import multiprocessing, os, time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import call
from nodeele.parallel import local
local._IDLE_TIMEOUT_SECONDS = 3600
{inspect.getsource(call_in_worker_process)}
{body}
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_callers_pool_shuts_down_without_waiting_for_idle_workers(start_method, write_file):
    body = f"""
if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context({start_method!r})) as pool:
        print(pool.submit(call_in_worker_process, abs, -7).result())
"""
    command = [sys.executable, write_file(build_worker_script(body), "script.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("7\n", "")


def test_worker_and_trackers_exit_after_sigkill_of_their_parent():
    script = build_worker_script(
        "print(call_in_worker_process(abs, -7), flush=True); time.sleep(600)"
    )
    with psutil.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout.readline() == b"7\n"
        assert len(process.children()) == 3
        process.kill()
        # The pipe reaches its end only once every child that inherited it has exited.
        assert process.communicate(timeout=60)[0] == b""
