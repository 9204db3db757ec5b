"""A `.pt2` file from `torch.export.save` as a model source."""

from trtship.export.sources.exported_program.conversion import can_load, load_model

__all__ = ["can_load", "load_model"]
