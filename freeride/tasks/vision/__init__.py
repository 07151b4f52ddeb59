"""Image classifiers: the `image-train` and `image-classify` tasks."""
