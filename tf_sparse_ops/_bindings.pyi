"""Build information and SIMD target selection, implemented in cc/bindings."""

tensorflow_version: str
compiler: str

def available_targets() -> list[str]:
    """Returns the names of the SIMD targets that this CPU supports, best first."""

def current_target() -> str:
    """Returns the name of the SIMD target that the kernels use."""

def force_target(name: str | None) -> None:
    """Makes the kernels use the SIMD target `name`, or the best one if `name` is None."""
