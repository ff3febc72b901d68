"""Deleting finished jobs, and what they leave behind, once they have been kept for long enough."""
