"""Distributed inference on Ray Data, which schedules and retries the tasks."""
