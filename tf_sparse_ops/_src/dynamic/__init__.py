"""Dynamic tables, which map raw keys to rows and grow during training."""
