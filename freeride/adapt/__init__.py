"""Runs inside the trainer, and fits its pipeline schedule to slow links."""
