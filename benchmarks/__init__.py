"""Scripts that measure speed, memory and accuracy. Run each with python -m."""
