"""Calling model servers."""
