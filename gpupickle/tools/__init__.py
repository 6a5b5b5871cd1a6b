"""Work on files and on weights: `convert`, `inspect`, `verify`, `weights` and `set_weights`."""
