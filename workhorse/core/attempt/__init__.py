"""One run of a job, and all that surrounds the job's own code while it runs."""
