"""Schedules and commands: what is declared, when it occurs, and how occurrences become jobs."""
