"""Library loading, kernel dispatch, and helpers for tensors and variables."""
