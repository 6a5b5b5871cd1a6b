"""Try a file in a new process that has no GPU."""
