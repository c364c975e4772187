"""Sandboxes at a provider, such as Modal or Daytona, through Harbor's environment layer."""
