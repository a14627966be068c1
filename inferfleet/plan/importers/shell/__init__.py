"""Follows a shell script as far as its text tells, and lists the commands that it would run."""
