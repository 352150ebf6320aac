"""Validates the arguments of dynamic tables and of their eviction callback."""

import numbers


def check_integer_range(name: str, value: object, start: int, stop: int = 2**62) -> None:
    """Raises `ValueError` unless `value`, the argument `name`, is an integer in [start, stop)."""
    if not (isinstance(value, numbers.Integral) and start <= int(value) < stop):
        raise ValueError(f"{name} must be an integer in [{start}, {stop}); got {name}={value!r}.")


def check_eviction_limits(unused_for: int | None, keep: int | None) -> None:
    """Raises `ValueError` if the limits of `GrowingTable.evict` are out of range, or both None."""
    if unused_for is None and keep is None:
        raise ValueError(
            "At least one of unused_for and keep must be set; got unused_for=None, keep=None."
        )
    if unused_for is not None:
        check_integer_range("unused_for", unused_for, 1)
    if keep is not None:
        check_integer_range("keep", keep, 0)
