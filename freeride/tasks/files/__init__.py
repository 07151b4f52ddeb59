"""Reading files as people have them, and writing results safely."""
