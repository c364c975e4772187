"""Playing one rollout: its stages, model calls, tools and record."""
