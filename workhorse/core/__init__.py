"""What every job goes through, from its enqueue to its outcome. Start with exchange.py.

docs/architecture.md follows a job through these files, and its glossary has the words that they use.
"""
