"""What holds jobs back on purpose: rates, pauses, and operators' overrides of a queue's limits."""
