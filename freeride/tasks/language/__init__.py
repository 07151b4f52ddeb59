"""Hugging Face models over JSON Lines: the `generate` and `embed` tasks."""
