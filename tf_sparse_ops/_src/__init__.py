"""The implementation. Only the names that the top-level modules export are public."""
