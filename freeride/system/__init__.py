"""This machine: its GPUs, their driver, and its processes."""
