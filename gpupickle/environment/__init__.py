"""What is installed: the distribution that a module belongs to, and the versions of a writer."""
