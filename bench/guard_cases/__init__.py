"""For guard.py: the programs that it starts."""
