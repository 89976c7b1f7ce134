"""The wall time and peak memory of a whole command, with all the processes that it starts."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

NODEELE_COMMAND = (sys.executable, "-m", "nodeele")
_SECONDS_BETWEEN_SAMPLES = 0.1


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def measure_command(command: Sequence[object], directory: Path) -> Measurement:
    """Run `command` in `directory` with an empty cache. Shared pages count once per process."""
    with (
        tempfile.TemporaryDirectory() as cache,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
    ):
        started, peak, sampled = time.perf_counter(), 0, 0.0
        process = psutil.Popen(
            list(map(str, command)),
            cwd=directory,
            env=os.environ | {"NODEELE_CACHE": cache},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
        while process.poll() is None:
            if time.perf_counter() - sampled > _SECONDS_BETWEEN_SAMPLES:
                peak, sampled = max(peak, _get_resident_bytes(process)), time.perf_counter()
            time.sleep(0.005)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
        return Measurement(seconds, peak / 1e6, output.read())


def select_median(costs: Sequence[Measurement]) -> Measurement:
    middle = sorted(costs)[len(costs) // 2]
    return middle._replace(megabytes=max(item.megabytes for item in costs))


def _get_resident_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for item in [process, *process.children(recursive=True)]:
            total += item.memory_info().rss
    return total
