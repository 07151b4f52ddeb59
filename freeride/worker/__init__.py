"""What runs inside an iterative side task.

`runner` calls the task's function with a `context`, whose ctx.steps() gives the iterators in `loops`. Those tell the
`controller` of every item. It waits for a bubble (`stepping`, `pacing`), tracks where the task is in its loops
(`progress`), and decides when to write a checkpoint (`saving`, `checkpoints`) and when to leave (`stop_signals`).
"""
