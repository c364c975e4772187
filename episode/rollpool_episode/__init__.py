"""What both ends of a pool share: tasks, tasksets, toolsets, agents and traces."""
