"""The values that jobs return, and waiting for a job to end."""
