"""Workers, which play rollouts, and the supervisor that keeps a machine's workers running."""
