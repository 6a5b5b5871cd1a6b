"""A project with what people write. Tests copy it, save its models, and load them without it."""
