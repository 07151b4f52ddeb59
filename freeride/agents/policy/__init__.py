"""What the agent decides: events in, commands out, time as a field."""
