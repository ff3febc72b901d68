"""Whether workers live, and what becomes of the jobs of one that has died."""
