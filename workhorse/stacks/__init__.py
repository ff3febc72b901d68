"""Shows an operator where a running job's code is."""
