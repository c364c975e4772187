"""Rollouts played in the caller's own process: the worker's stages, with no broker or node."""
