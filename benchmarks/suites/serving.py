"""Requests to an export with `stock_ops=True`, compared with an export of Keras's layers."""

from functools import partial

from benchmarks.implementations import serving
from benchmarks.runner.harness import TSO, Comparison, Row, disable_output_check
from benchmarks.workloads import MODEL, LookupWorkload

BATCH_AND_BAG_SIZES = [(1, 1), (1, 50), (64, 10), (2048, 1), (2048, 50)]
EXPORT_FORMATS = {TSO: "stock_ops", "with the library": "library", "Keras": "keras"}


def make_comparisons() -> list[Comparison]:
    rows_by_title = {
        f"{input_format} ids": {
            f"{batch_size:,} bags of {bag_size}": _make_row(
                MODEL._replace(batch_size=batch_size, bag_size=bag_size), input_format
            )
            for batch_size, bag_size in BATCH_AND_BAG_SIZES
        }
        for input_format in ("dense", "padded", "ragged", "weighted")
    }
    rows_by_title["latency"] = {
        f"batch of {batch_size}, {client_count} at once, {statistic}": _make_latency_row(
            MODEL._replace(batch_size=batch_size), client_count=client_count, percentile=percentile
        )
        for batch_size in (1, 128)
        for client_count in (1, 4)
        for statistic, percentile in [("median", 50), ("99th percentile", 99)]
    }
    return [
        Comparison(f"Portable export: {title}", ("Keras",), rows)
        for title, rows in rows_by_title.items()
    ]


def _make_row(workload: LookupWorkload, input_format: serving.InputFormat, **options: int) -> Row:
    return {
        name: partial(serving.make_request_case, workload, input_format, export_format, **options)
        for name, export_format in EXPORT_FORMATS.items()
    }


def _make_latency_row(workload: LookupWorkload, **options: int) -> Row:
    row = _make_row(workload, "dense", **options)
    make_case = partial(serving.make_request_case, workload, "dense", **options)
    for quantization in ("int8", "int4"):
        for export_format in ("stock_ops", "library"):
            row[f"{quantization}, {export_format}"] = disable_output_check(
                partial(make_case, export_format, quantization)
            )
    return row
