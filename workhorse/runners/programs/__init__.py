"""The helper processes that see to it that no program outlives its worker, and the line they talk on."""
