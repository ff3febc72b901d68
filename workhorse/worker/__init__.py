"""A worker: it puts the core and the features' duties together, starts them, and stops them."""
