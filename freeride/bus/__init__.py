"""What processes share: the device pages, the messages, and where to find each other."""
