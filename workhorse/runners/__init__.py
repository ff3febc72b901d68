"""One runner for each kind of job. dispatch.py chooses."""
