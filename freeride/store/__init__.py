"""What outlives the agent: the queue, and each task's log. It all lies in FREERIDE_STATE_DIR."""
