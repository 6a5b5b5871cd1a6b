"""Report what a file holds and needs, without running it."""
