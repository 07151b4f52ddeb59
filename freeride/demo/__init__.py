"""`freeride demo`: a real DeepSpeed pipeline beside real side tasks, and how to measure both."""
