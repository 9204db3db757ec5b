"""The bundle: a directory of model files, and the manifest that describes them."""

from trtship.bundle.bindings import Binding, EngineBindings, TensorFormat
from trtship.bundle.heads import Head
from trtship.bundle.heads.base import Task
from trtship.bundle.heads.classification import MultiLabelHead
from trtship.bundle.heads.detection import AnchorHead, AnchorLevel, DecodedBoxHead, DflHead, GridHead
from trtship.bundle.heads.raw import RawHead
from trtship.bundle.input_spec import InputSpec, Interpolation, Resize
from trtship.bundle.manifest import (
    AccuracyCheck,
    Engine,
    EngineGraph,
    FileRecord,
    Manifest,
    Precision,
    QuantizationTarget,
    SourceRecord,
    Verdict,
    get_model_filename,
)
from trtship.bundle.model_spec import ModelSpec
from trtship.bundle.store import Bundle, BundleWriter, create_bundle, update_bundle

__all__ = [
    "AccuracyCheck",
    "AnchorHead",
    "AnchorLevel",
    "Binding",
    "Bundle",
    "BundleWriter",
    "DecodedBoxHead",
    "DflHead",
    "Engine",
    "EngineBindings",
    "EngineGraph",
    "FileRecord",
    "GridHead",
    "Head",
    "InputSpec",
    "Interpolation",
    "Manifest",
    "ModelSpec",
    "MultiLabelHead",
    "Precision",
    "QuantizationTarget",
    "RawHead",
    "Resize",
    "SourceRecord",
    "Task",
    "TensorFormat",
    "Verdict",
    "create_bundle",
    "get_model_filename",
    "update_bundle",
]
