"""Memory measurements of the current process."""

import ctypes
import re
from pathlib import Path


def read_status_bytes(field, file_name="status"):
    """Returns a size that `/proc/self/<file_name>` lists in kB, such as "VmRSS", in bytes."""
    text = Path("/proc/self", file_name).read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", text)[1])


def measure_peak_growth(action):
    """Returns by how many bytes the peak resident size during `action()` exceeds the initial."""
    # Otherwise an allocation could reuse freed memory that is still resident, and go unnoticed.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_bytes = read_status_bytes("VmRSS")
    action()
    return read_status_bytes("VmHWM") - initial_bytes
