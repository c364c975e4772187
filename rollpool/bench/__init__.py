"""What it takes to measure a pool without a real model."""
