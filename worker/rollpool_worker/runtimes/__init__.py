"""The built-in runtimes, and what it takes to give a rollout one."""
