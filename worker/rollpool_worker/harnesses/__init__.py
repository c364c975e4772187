"""What drives the model in a rollout: a built-in loop, the code of a user, or a program."""
