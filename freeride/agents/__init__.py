"""The node's agent. `scheduler` and `lending` are pure policy; the rest is the shell that carries it out."""
