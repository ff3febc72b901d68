"""What every job goes through, from its enqueue to its outcome. Start with exchange.py."""
