"""The pipeline interface, and the pipelines that do not call CUDA."""
