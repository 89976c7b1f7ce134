"""Time whole commands beside their baselines, and print the ratios of wall time and peak memory.

    NODEELE_DATA=DIR python experiments/speed.py [NAME ...]

It needs the extra `test`. With no NAME, it runs all and rewrites the docs' table.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from profiling import NODEELE_COMMAND, Measurement, measure_command, select_median
from public import find_tables, format_markdown_table, publish_table
from workloads import COMPARE_ARGUMENTS, generate_distinct_pairs, write_lines, write_table

RECIPE_COMMAND = (
    sys.executable,
    Path(os.environ["NODEELE_DATA"]).resolve() / "yardsticks/plain_recipe.py",
)
PANDAS = sys.executable, "-c", "import pandas"
SACREBLEU = (sys.executable, "-m", "sacrebleu", "reference.txt", "-i", *COMPARE_ARGUMENTS[-2:])
MODELS = ("nodeele", "svm", "rf")


@dataclass(frozen=True)
class Benchmark:
    work: str
    arguments: Sequence[object]
    baseline: str
    baseline_command: Sequence[object]
    # The runs alternate, and the median counts.
    run_count: int
    prepare: Callable[[Path], object] = lambda directory: None


def create_cv_benchmark(work: str, run_count: int, *options: str) -> Benchmark:
    inputs = [*find_tables("bio-mqm.de-en").values(), *options]
    arguments = ["cv", *inputs, "--models", ",".join(MODELS), "--json", "-"]
    return Benchmark(work, arguments, "plain recipe", [*RECIPE_COMMAND, *inputs], run_count)


def create_compare_benchmark(language_pair: str, count: int, run_count: int) -> Benchmark:
    return Benchmark(
        f"`compare`, {count:,} segments, {language_pair}",
        ["compare", *COMPARE_ARGUMENTS, "-l", language_pair],
        "sacrebleu",
        [*SACREBLEU, "-m", "bleu", "chrf", "--paired-bs", "-f", "text"],
        run_count,
        lambda directory: write_lines(generate_distinct_pairs(language_pair, count), directory),
    )


def create_benchmarks() -> dict[str, Benchmark]:
    (large,) = find_tables("wmt23-mqm.zh-en").values()
    beside_pandas = partial(
        Benchmark, baseline="`import pandas`", baseline_command=PANDAS, run_count=11
    )
    return {
        "cv-small": create_cv_benchmark(
            "`cv`, 178 pairs", 3, "--systems", "TMT_run1", "HuaweiTSC_run1"
        ),
        "cv-large": create_cv_benchmark("`cv`, 9,450 pairs", 1),
        "features": Benchmark(
            "`features`, wmt23-mqm.zh-en",
            ["features", large, "-o", "features.tsv"],
            "plain recipe",
            [*RECIPE_COMMAND, large, "--only-features"],
            run_count=1,
        ),
        "compare-large-zh": create_compare_benchmark("zh-en", 20_000, 3),
        "compare-large-de": create_compare_benchmark("en-de", 20_000, 3),
        "compare-small-zh": create_compare_benchmark("zh-en", 1000, 5),
        "compare-small-de": create_compare_benchmark("en-de", 1000, 5),
        "check": beside_pandas(
            "`check`, 1,000 rows",
            ["check", "judged.tsv"],
            prepare=lambda directory: write_table(
                generate_distinct_pairs("en-de", 1000), directory / "judged.tsv"
            ),
        ),
        "help": beside_pandas("`--help`", ["--help"]),
    }


def run_benchmark(benchmark: Benchmark) -> tuple[Measurement, Measurement]:
    with tempfile.TemporaryDirectory() as name:
        benchmark.prepare(directory := Path(name))
        commands = [*NODEELE_COMMAND, *benchmark.arguments], benchmark.baseline_command
        measurements = [
            [measure_command(command, directory) for command in commands]
            for _ in range(benchmark.run_count)
        ]
    measured, baseline = map(select_median, zip(*measurements, strict=True))
    return measured, baseline


def build_row(benchmark: Benchmark, measured: Measurement, baseline: Measurement) -> list[str]:
    return [
        benchmark.work,
        benchmark.baseline,
        f"{measured.seconds:.3g} / {baseline.seconds:.3g}",
        f"**{baseline.seconds / measured.seconds:.2f}**",
        f"{measured.megabytes:,.0f} / {baseline.megabytes:,.0f}",
        f"{measured.megabytes / baseline.megabytes:.2f}",
    ]


def build_accuracy_table(measured: Measurement, baseline: Measurement) -> str:
    models, plain = json.loads(measured.output)["models"], json.loads(baseline.output)["accuracy"]
    rows = [
        ["nodeele", *(f"{100 * models[name]['accuracy']:.1f}" for name in MODELS)],
        ["plain recipe", *(f"{100 * plain[name]:.1f}" for name in MODELS)],
    ]
    return format_markdown_table(["Accuracy", *(f"`{name}`" for name in MODELS)], rows)


def main(selected_names: list[str]) -> None:
    benchmarks, rows, costs = create_benchmarks(), [], {}
    if not set(selected_names) <= set(benchmarks):
        sys.exit(f"The benchmarks are: {', '.join(benchmarks)}.")
    for name in selected_names or benchmarks:
        costs[name] = run_benchmark(benchmarks[name])
        rows.append(build_row(benchmarks[name], *costs[name]))
        print(*rows[-1], sep="\t", flush=True)
    if "cv-large" in costs:
        print(build_accuracy_table(*costs["cv-large"]))
    if not selected_names:
        header = ["Work", "Baseline", "Seconds, ours / its", "Times as fast", "MB", "Memory ratio"]
        publish_table("baselines", format_markdown_table(header, rows))
        publish_table("recipe-accuracy", build_accuracy_table(*costs["cv-large"]))


if __name__ == "__main__":
    main(sys.argv[1:])
