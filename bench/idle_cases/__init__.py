"""The parts of idle_time.py."""
