"""For latency.py and load.py: the rig that takes the samples, and the processes at its far ends."""
