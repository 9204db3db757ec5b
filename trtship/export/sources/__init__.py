"""Model sources: one module for each kind of model that can be exported, registered in `registry.SOURCES`."""
