"""Many nodes, on Ray. Only the small programs `node_proxy` and `hub_proxy` load Ray, as it ends them with its head."""
