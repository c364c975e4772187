"""Environments of other frameworks, as tasksets. Each imports its framework only on use."""
