"""The rollout: waves, each host's update, and the revert after a failure."""
