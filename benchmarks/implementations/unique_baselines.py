"""`unique` with pandas, Arrow and NumPy. Each run returns the inverse index."""

import numpy as np

from benchmarks.runner.harness import BenchmarkCase
from benchmarks.workloads import UniqueWorkload


def make_pandas_case(workload: UniqueWorkload) -> BenchmarkCase:
    import pandas

    inputs = workload.make_inputs()
    return BenchmarkCase(lambda index: pandas.factorize(inputs[index % 2])[0], tolerance=0)


def make_arrow_case(workload: UniqueWorkload) -> BenchmarkCase:
    import pyarrow
    import pyarrow.compute

    inputs = [pyarrow.array(values) for values in workload.make_inputs()]
    return BenchmarkCase(lambda index: inputs[index % 2].dictionary_encode().indices, tolerance=0)


def make_numpy_case(workload: UniqueWorkload) -> BenchmarkCase:
    inputs = workload.make_inputs()
    return BenchmarkCase(
        lambda index: np.unique(inputs[index % 2], return_inverse=True)[1], tolerance=0
    )
