"""Trying, checking and regrading a taskset in the caller's own process."""
