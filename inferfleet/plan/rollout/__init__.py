"""A rollout's decisions: its waves, its speed gate, and what a rollback undoes."""
