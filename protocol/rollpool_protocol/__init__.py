"""What travels between rollpool's processes, and the link that carries it."""
