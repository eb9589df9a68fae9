"""Each suite has `jobs(size)` for the runner to time, or `run(options)` to yield rows by its own method."""
