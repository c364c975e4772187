"""Running another project's library under any Python, in a fork of its own for each use."""
