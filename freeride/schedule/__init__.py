"""Pipeline schedules: their model, a simulator and a planner. Nothing here does I/O or reads a clock."""
