"""The one process of ours that stays on a host: it restarts what hangs, and offers metrics."""
