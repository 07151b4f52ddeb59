"""The node's agent. `policy` decides, with no I/O; the rest is the shell that carries it out."""
