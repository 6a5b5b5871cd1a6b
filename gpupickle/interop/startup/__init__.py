"""A folder that `gpupickle run` puts on the path of each Python that its program starts."""
