"""Walk an object, find its arrays, unwrap it, or make a stub of it."""
