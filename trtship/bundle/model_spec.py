"""The model spec: how to build a network's input, and how to interpret its outputs."""

from trtship.bundle.heads import Head
from trtship.bundle.heads.base import OutputShapes, Task
from trtship.bundle.heads.classification import ClassifierHead
from trtship.bundle.input_spec import InputSpec
from trtship.bundle.schema import Record


class ModelSpec(Record, frozen=True):
    """The model's labels, input and outputs, as returned by `model.description`.

    Attributes:
        labels: The class names, indexed by class ID.
        preprocessing: The input tensor, and the resize and normalization that produce it.
        head: The layout of the outputs. None for a classifier with mutually exclusive classes.
        probabilities: Whether a classifier's graph includes its softmax or sigmoid.
        synsets: The WordNet ID of each label. Empty if the labels have none.
    """

    labels: tuple[str, ...]
    preprocessing: InputSpec
    head: Head | None = None
    probabilities: bool = False
    synsets: tuple[str, ...] = ()

    @property
    def task(self) -> Task:
        """The task that the outputs are post-processed for."""
        return (self.head or ClassifierHead).task

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The shape of the input tensor without the batch axis: (channels, height, width)."""
        return self.preprocessing.shape

    @property
    def outputs(self) -> OutputShapes:
        """The name of each output in order, with its shape without the batch axis."""
        return (self.head or ClassifierHead()).get_output_shapes(self.preprocessing, len(self.labels))
