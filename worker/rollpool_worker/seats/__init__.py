"""Episodes that a task drives itself, or in which several agents take part."""
