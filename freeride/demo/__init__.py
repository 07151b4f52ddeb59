"""A real DeepSpeed pipeline beside real side tasks, and how to measure both. bench/ and the tests use it too."""
