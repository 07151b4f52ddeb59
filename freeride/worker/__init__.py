"""What runs inside an iterative side task."""
