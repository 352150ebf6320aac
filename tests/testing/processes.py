"""Runs programs in subprocesses. Importing this module does not load tf_sparse_ops."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.testing.paths import REPOSITORY_ROOT

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tensorflow", "keras"])


def run_python(*arguments, check=True, timeout=600, **environment):
    """Runs a new Python interpreter.

    Args:
        *arguments: The command line arguments of the interpreter.
        check: If True, the process must succeed. If False, it must fail.
        timeout: The time limit in seconds.
        **environment: Environment variables to set.

    Returns:
        The standard output if `check` is True, otherwise the standard error.
    """
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return _check_and_get_output(result.returncode, result.stdout, result.stderr, check)


def run_module(module_name, *arguments, check=True, timeout=600, **environment):
    """Like `run_python("-m", module_name, ...)`, but starts several seconds faster.

    The process is forked from a server that has imported TensorFlow and has run no op.
    """
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = _FORK_SERVER.Process(
            target=_run_as_main, args=(module_name, arguments, environment, output_paths)
        )
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
        stdout, stderr = (path.read_text() for path in output_paths)
        return _check_and_get_output(process.exitcode, stdout, stderr, check)


def run_measurement(function_name, *arguments, **options):
    """Returns the result of a function of `programs.measurements`, called through `run_module`."""
    module_name = "tests.testing.programs.measurements"
    return json.loads(run_module(module_name, function_name, *arguments, **options))


def run_dynamic_scenario(function_name, *arguments, **options):
    """Like `run_measurement`, for a function of `programs.dynamic_scenarios`."""
    module_name = "tests.testing.programs.dynamic_scenarios"
    return json.loads(run_module(module_name, function_name, *arguments, **options))


def _run_as_main(module_name, arguments, environment, output_paths):
    for file_descriptor, path in enumerate(output_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), file_descriptor)
    os.environ.update(environment)
    sys.argv = [module_name, *map(str, arguments)]
    runpy.run_module(module_name, run_name="__main__", alter_sys=True)


def _check_and_get_output(exit_code, stdout, stderr, expect_success):
    assert exit_code is not None, f"The process timed out. stderr:\n{stderr[-4000:]}"
    expected = "0" if expect_success else "nonzero"
    assert (exit_code == 0) == expect_success, (
        f"The exit code must be {expected}; got {exit_code}.\n"
        f"stdout:\n{stdout[-2000:]}\nstderr:\n{stderr[-4000:]}"
    )
    return stdout if expect_success else stderr
