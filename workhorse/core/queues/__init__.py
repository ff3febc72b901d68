"""Named queues: which of their jobs may run next."""
