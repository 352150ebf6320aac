"""Recommenders Addons, which needs an older TensorFlow and so runs in another interpreter."""

import json
import subprocess
from pathlib import Path

from benchmarks.runner.harness import BenchmarkCase, get_no_output
from benchmarks.workloads import LookupWorkload

# Created by `make .venv-addons`.
ADDONS_PYTHON = Path(__file__).parents[2] / ".venv-addons/bin/python"


def make_addons_step_case(workload: LookupWorkload) -> BenchmarkCase:
    module_name = "benchmarks.implementations.addons_process"
    command = [ADDONS_PYTHON, "-m", module_name, json.dumps(workload._asdict())]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def time_step(batch_index: int) -> float:
        print(batch_index, file=process.stdin, flush=True)
        # Skip the log lines that Addons writes to stdout.
        reply = next(line for line in process.stdout if line.startswith("ms "))
        return float(reply.split()[1])

    return BenchmarkCase(time_step, get_no_output, is_self_timed=True)
