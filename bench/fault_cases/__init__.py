"""For soak.py: the faults, and the training and agent that suffer them."""
