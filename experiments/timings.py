"""Time every feature as a command, start-up included, and from Python, with its libraries loaded.

    NODEELE_DATA=DIR python experiments/timings.py [WORD ...]

With words, it times the work whose names hold any. With none, it rewrites the docs' table.
The encoder's row needs the extra `pretrained`, and a download.
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import pandas as pd
from profiling import NODEELE_COMMAND, measure_command
from public import format_markdown_table, publish_table
from workloads import generate_distinct_pairs, read_public_table

import nodeele
from nodeele.cli.commands import SAMPLE_DIRECTORY
from nodeele.corpus.formats.writer import write_table

LARGE = "wmt24-esa.en-zh"
SYSTEMS = {"small.tsv": ["engine-1", "engine-2"], "large.tsv": ["GPT-4", "ONLINE-B"]}
FORMATS = ("tsv", "tsv.gz", "csv", "jsonl", "xlsx")


class TimingCase(NamedTuple):
    name: str
    # In both, {} stands for the input.
    command: str
    call: Callable[[str], Any]
    inputs: tuple[str, str] = ("small.tsv", "large.tsv")


def iterate_cases() -> Iterator[TimingCase]:
    for suffix in FORMATS:
        inputs = f"100.{suffix}", f"20000.{suffix}"
        yield TimingCase(
            f"`check`, {suffix} of 100 and 20,000 pairs", "check {}", nodeele.check, inputs
        )
    yield TimingCase(
        "`check`, MQM TSV and WMT folder", "check {}", nodeele.check, ("mqm.tsv", "wmt23")
    )
    yield TimingCase("`check`", "check {}", nodeele.check)
    yield TimingCase("`features`", "features {} -o out.tsv", nodeele.feature_table)
    yield TimingCase(
        "`train`", "train {} -o model", lambda table: nodeele.train(table).save("model")
    )
    yield TimingCase("`predict`", "predict {} --model model -o out.tsv", predict_pairs)
    yield TimingCase(
        "`predict` to XLSX", "predict {} --model model -o out.xlsx", predict_to_workbook
    )
    yield TimingCase("`sheet`", "sheet {} --systems {systems} -o sheet.xlsx", draw_sheet)
    yield TimingCase("`compare`, all systems", "compare {}", nodeele.compare)
    yield TimingCase(
        "`compare --html`", "compare {} --html out.html", lambda t: write_page(nodeele.compare(t))
    )
    yield TimingCase("`cv --models logistic`", "cv {} --models logistic", run_logistic_cv)
    reports = "--html out.html --latex out.tex --figures figures"
    yield TimingCase(
        "The same with all reports", f"cv {{}} --models logistic {reports}", run_cv_with_reports
    )
    rated = "mlqe-100.tsv", "mlqe.tsv"
    yield TimingCase(
        "`qe score`, log-probabilities", "qe score {} -o out.tsv", nodeele.qe_score, rated
    )
    yield TimingCase("`qe train`, light", "qe train {} -o light", train_estimator, rated)
    yield TimingCase(
        "`qe score --estimator`", "qe score {} --estimator light -o out.tsv", apply_estimator, rated
    )
    scored = "scored-100.tsv", "scored.tsv"
    yield TimingCase(
        "`qe evaluate --plot`", "qe evaluate {} --plot out.svg", evaluate_scores, scored
    )
    yield TimingCase(
        "`predict --encoder default`, 120 and 300 pairs",
        "predict {} --encoder default -o out.tsv",
        lambda table: nodeele.load(encoder="default").predict(table),
        ("small.tsv", "300.tsv"),
    )


def predict_pairs(table: str) -> pd.DataFrame:
    return nodeele.load("model").predict(table)


def predict_to_workbook(table: str) -> None:
    write_table(predict_pairs(table), "out.xlsx")


def draw_sheet(table: str) -> None:
    nodeele.sheet(table, path="sheet.xlsx", systems=SYSTEMS[table])


def write_page(result: Any) -> Any:
    result.to_html("out.html")
    return result


def run_logistic_cv(table: str) -> Any:
    return nodeele.cross_validate(table, models="logistic")


def run_cv_with_reports(table: str) -> None:
    report = write_page(run_logistic_cv(table))
    report.to_latex("out.tex")
    report.save_figures("figures")


def train_estimator(table: str) -> None:
    nodeele.qe_train(table).save("light")


def apply_estimator(table: str) -> None:
    nodeele.qe_score(table, estimator="light")


def evaluate_scores(table: str) -> None:
    nodeele.qe_evaluate(table).plot("out.svg")


def write_inputs(data: Path) -> None:
    Path("small.tsv").symlink_to(SAMPLE_DIRECTORY / "judged.tsv")
    Path("mqm.tsv").symlink_to(next(data.rglob("mqm_ted_ende.tsv")))
    Path("wmt23").symlink_to(next(data.rglob("mt-metrics-eval-v2/wmt23")))
    write_table(read_public_table(LARGE), "large.tsv")
    pairs = generate_distinct_pairs("en-de", 20_000)
    for name in ["300.tsv", *(f"{size}.{end}" for size in (100, 20_000) for end in FORMATS)]:
        write_table(pairs[: int(name.partition(".")[0])], name)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=data / "data/published")
    ) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        os.environ["NODEELE_DATASETS_URL"] = f"http://127.0.0.1:{server.server_port}"
        rated = nodeele.get_dataset("mlqe.en-de")
        server.shutdown()
    for name, table in {"mlqe": rated, "scored": nodeele.qe_score(rated)}.items():
        write_table(table, f"{name}.tsv")
        write_table(table[:: len(table) // 100], f"{name}-100.tsv")
    nodeele.train("small.tsv").save("model")
    train_estimator("mlqe.tsv")


def time_call(call: Callable[[str], Any], input_path: str) -> float:
    with tempfile.TemporaryDirectory() as os.environ["NODEELE_CACHE"]:
        started = time.perf_counter()
        call(input_path)
        return time.perf_counter() - started


def build_row(case: TimingCase) -> list[str]:
    commands = []
    for input_path in case.inputs:
        line = case.command.format(input_path, systems=" ".join(SYSTEMS.get(input_path, ())))
        commands.append(measure_command([*NODEELE_COMMAND, *line.split()], Path.cwd()))
    _, *calls = (time_call(case.call, input_path) for input_path in (case.inputs[0], *case.inputs))
    return [
        case.name,
        *(f"{measurement.seconds:.1f}" for measurement in commands),
        *(f"{seconds:.2f}" for seconds in calls),
        f"{commands[-1].megabytes:,.0f}",
    ]


def time_single_predictions() -> str:
    pairs, rows = generate_distinct_pairs("en-de", 300), []
    for name, judge in {"Built-in": nodeele.load(), "Trained": nodeele.train(pairs)}.items():
        started = time.perf_counter()
        for index in range(len(pairs)):
            judge.predict(pairs[index : index + 1])
        rows.append([name, f"{1000 * (time.perf_counter() - started) / len(pairs):.1f}"])
    return format_markdown_table(["Judge", "Milliseconds a call"], rows)


def main(name_filters: list[str]) -> None:
    warnings.simplefilter("ignore", nodeele.InputWarning)
    os.environ["NODEELE_DATA"] = str(data := Path(os.environ["NODEELE_DATA"]).resolve())
    rows = []
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["NODEELE_CACHE"] = directory
        write_inputs(data)
        for case in iterate_cases():
            if not name_filters or any(name_filter in case.name for name_filter in name_filters):
                rows.append(build_row(case))
                print(*rows[-1], sep="\t", flush=True)
        print(single := time_single_predictions())
    if not name_filters:
        header = ["Work", "Command, small", "large", "Python, small", "large", "MB, large"]
        publish_table("timings", format_markdown_table(header, rows))
        publish_table("single", single)


if __name__ == "__main__":
    main(sys.argv[1:])
