"""Times each implementation in its own process, checks that outputs agree, and prints Markdown."""

import argparse
import dataclasses
import os
import sys
from pathlib import Path

from benchmarks.runner.execution import RunOptions, check_packages, run_suite, select_cases
from benchmarks.runner.report import format_details, format_json, format_summary
from benchmarks.suites import DEFAULT_SUITE_NAMES, SUITES
from benchmarks.workloads import BENCH_SEED

MIN_ROUND_COUNT = 3


def parse_arguments() -> argparse.Namespace:
    suite_names = ", ".join(SUITES)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {suite_names}; default: all but sweep")
    parser.add_argument("--rows", default="", help="a regular expression for 'title: row label'")
    parser.add_argument(
        "--implementations", default="", help="a regular expression for the column names"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--simd", help="force one of tso.build_info()['simd_targets']")
    parser.add_argument("--seconds", type=float, default=0.8, help="measurement time for each case")
    parser.add_argument(
        "--rounds", type=int, default=8, help="the interleaved rounds that share --seconds"
    )
    parser.add_argument(
        "--profile", action="store_true", help="print the time of each TensorFlow op type"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="output path for all results")
    parser.add_argument("--chart", help="output path for a chart of the headline ratios")
    parser.add_argument(
        "--compare-with",
        type=Path,
        metavar="DIRECTORY",
        help="replace the baselines with the tf_sparse_ops of this built checkout",
    )
    arguments = parser.parse_args()
    if unknown_names := sorted(set(arguments.suites) - set(SUITES)):
        parser.error(f"Suites must be among {suite_names}; got {', '.join(unknown_names)}.")
    if arguments.rounds < MIN_ROUND_COUNT:
        parser.error(f"--rounds must be at least {MIN_ROUND_COUNT}; got {arguments.rounds}.")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"The directory of --json must exist; got {arguments.json}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    options = RunOptions(
        row_pattern=arguments.rows,
        implementation_pattern=arguments.implementations,
        thread_count=arguments.threads,
        simd_target=arguments.simd,
        seconds_per_case=arguments.seconds,
        round_count=arguments.rounds,
        profile_ops=arguments.profile,
        reference_checkout=arguments.compare_with,
    )
    suite_names = arguments.suites or DEFAULT_SUITE_NAMES
    suites = [select_cases(SUITES[name](), options) for name in suite_names]
    try:
        for comparisons in suites:
            check_packages(comparisons, options)
    except FileNotFoundError as error:
        sys.exit(str(error))

    print(f"Median times on {options.thread_count} threads, with BENCH_SEED={BENCH_SEED}.")
    print(f"In parentheses: the lowest and highest of {options.round_count} interleaved rounds.")
    print("Ratio: the time of the baseline divided by the time of tf_sparse_ops.")
    if options.reference_checkout:
        print(f"The baseline is the reference checkout, {options.reference_checkout}.")
    settings = {"seed": BENCH_SEED, **dataclasses.asdict(options)}
    results = []
    for comparisons in suites:
        for result in run_suite(comparisons, options):
            print(format_details(result), flush=True)
            results.append(result)
            if arguments.json:  # Rewritten each time, so that an interrupted run has results.
                arguments.json.write_text(format_json(settings, results))
    print(format_summary(results))
    if arguments.chart:
        from benchmarks.runner.chart import draw_chart  # Only this option needs Matplotlib.

        draw_chart(results, arguments.chart)
    if any(result.find_mismatches(label) for result in results for label in result.rows):
        sys.exit("Some outputs differ from those of tf_sparse_ops; see the rows marked MISMATCH.")


if __name__ == "__main__":
    main()
