"""Running steps. A `StepRunner` moves a step's files, and an `Executor` gives it a process or a thread."""
