"""The one list of what is wrong, and the metrics. A feature's own problems are in its folder."""
