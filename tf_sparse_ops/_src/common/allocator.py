"""Configures glibc's malloc, from which TensorFlow allocates its CPU tensors."""

import ctypes
import os
from typing import NamedTuple


class _MallocParameter(NamedTuple):
    number: int  # The first argument of `mallopt`.
    tunable_name: str
    byte_count: int


_PARAMETERS = (
    # A smaller buffer comes from the heap. Before glibc 2.35, this is the largest valid value.
    _MallocParameter(-3, "mmap_threshold", 32 << 20),
    # Free memory at the end of a heap is returned to the system above this size.
    _MallocParameter(-1, "trim_threshold", 256 << 20),
    # The size of one heap of a thread. With less, malloc unmaps each such heap that becomes empty.
    _MallocParameter(-2, "top_pad", 64 << 20),
)


def retain_freed_buffers() -> None:
    """Makes malloc reuse the buffers of one step in the next, which avoids their page faults.

    A parameter that the environment sets keeps its value.
    """
    mallopt = ctypes.CDLL(None).mallopt
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    for number, tunable_name, byte_count in _PARAMETERS:
        if f"MALLOC_{tunable_name.upper()}_" not in os.environ and tunable_name not in tunables:
            mallopt(number, byte_count)
