"""For pipelines.py: the side programs, and ranks of which one is real while the others replay their calls."""
