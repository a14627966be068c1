"""Acts on one service: drain, stop, remove, status, logs."""
