"""The parts of `inspect`'s report that take a look into the object."""
