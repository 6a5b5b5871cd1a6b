"""Walk an object, find its arrays, unwrap it, or stand in for it."""
