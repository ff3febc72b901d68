"""Unique keys and debounce keys, which let one job stand in for a further enqueue."""
