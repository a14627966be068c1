"""What every step is given: the run, the host's plan and its agent."""
