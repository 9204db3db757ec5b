"""The inference backends, and the selection of one."""
