"""A job's arguments: from a call to JSON, and back."""
