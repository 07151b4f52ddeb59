"""For cluster_placement.py: a cluster on virtual time."""
