"""The task-specific part of export: one module for each task, registered in `registry.TASK_EXPORTERS`."""
