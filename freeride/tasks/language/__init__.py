"""Hugging Face models over JSON Lines: the `generate`, `embed` and `openai-batch` tasks."""
