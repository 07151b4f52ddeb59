"""Peer notifications: how the ranks of a job tell each other that they have come to a call."""
