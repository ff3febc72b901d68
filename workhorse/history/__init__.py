"""What outlives the jobs: counts, durations, deploys and outages."""
