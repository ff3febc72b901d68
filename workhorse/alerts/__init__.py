"""Tells people and programs when a problem begins and when it ends."""
