"""Batches: jobs that were enqueued together, and the one that runs after the last of them."""
