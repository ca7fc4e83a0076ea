"""What `task` and `session` are built from: outputs, setup hooks, and the lowering of tasks to execution steps."""
