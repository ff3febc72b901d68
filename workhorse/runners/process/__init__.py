"""Runs a job with `process=True` in a child process."""
