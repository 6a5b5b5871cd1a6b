"""Read a file's weights by name, and set them on a model."""
