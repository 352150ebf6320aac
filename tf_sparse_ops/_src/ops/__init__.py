"""The standalone ops, each with its gradient and its fallback."""
