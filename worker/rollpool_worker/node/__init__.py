"""One machine: its supervisor, and the template that workers are forked from."""
