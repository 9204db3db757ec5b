"""Running a graph as a sequence of partitions, so that perturbing a tensor reruns only the partitions downstream."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtship.bundle.input_spec import INPUT_NAME
from trtship.calibration.quantization.qdq_placement import ISOLATION_OP
from trtship.graphs.editing import get_name, serialize_model
from trtship.graphs.runner import GraphRunner
from trtship.runtime.cpu import get_worker_count
from trtship.types import Float32Array

BoundaryTensors = dict[str, Float32Array]  # the inputs and outputs of partitions, by name
Perturbation = Callable[[Float32Array], Float32Array]


@dataclass(frozen=True)
class _GraphPartition:
    input_names: list[str]
    output_names: list[str]
    runner: GraphRunner


class PartitionedGraph:
    """`model`, split after each node that produces one of the tensors in `boundary_names`. Thread-safe."""

    def __init__(self, model: ir.Model, boundary_names: Collection[str]) -> None:
        self._output_names = [get_name(value) for value in model.graph.outputs]
        self._partitions: list[_GraphPartition] = []
        nodes = []
        for node, next_node in itertools.pairwise([*model.graph, None]):
            assert node is not None
            nodes.append(node)
            # An isolating Identity stays in its input's partition, so that perturbing the input leaves the copy intact.
            if next_node is None or (
                next_node.op_type != ISOLATION_OP and any(value.name in boundary_names for value in node.outputs)
            ):
                self._partitions.append(_extract_partition(model, nodes))
                nodes = []

    def compute_baseline(self, batch: Float32Array) -> BoundaryTensors:
        """Run every partition on `batch`, without perturbations."""
        return self._run_partitions({INPUT_NAME: batch}, {}, {})

    def compute_perturbed_outputs(
        self, baseline: BoundaryTensors, tensor_names: Collection[str], perturb: Perturbation
    ) -> list[Float32Array]:
        """Return the graph's outputs with `perturb` applied to each of `tensor_names`, reusing `baseline` upstream."""
        updated = {INPUT_NAME: perturb(baseline[INPUT_NAME])} if INPUT_NAME in tensor_names else {}
        return self.get_outputs(self._run_partitions(updated, baseline, dict.fromkeys(tensor_names, perturb)))

    def get_outputs(self, tensors: BoundaryTensors) -> list[Float32Array]:
        return [tensors[name] for name in self._output_names]

    def _run_partitions(
        self, updated: BoundaryTensors, baseline: BoundaryTensors, perturbations: Mapping[str, Perturbation]
    ) -> BoundaryTensors:
        """Run the partitions that have an input in `updated`, or all if `baseline` is empty. Extends `updated`."""
        for partition in self._partitions:
            if not baseline or any(name in updated for name in partition.input_names):
                feed = {name: updated[name] if name in updated else baseline[name] for name in partition.input_names}
                updated.update(zip(partition.output_names, partition.runner.session.run(None, feed), strict=True))
            for name in perturbations.keys() & partition.output_names:
                updated[name] = perturbations[name](updated[name] if name in updated else baseline[name])
        return baseline | updated


def _extract_partition(model: ir.Model, nodes: list[ir.Node]) -> _GraphPartition:
    node_set = set(nodes)
    external_values = dict.fromkeys(
        value for node in nodes for value in node.inputs if value and value.producer() not in node_set
    )
    inputs = [value for value in external_values if not value.is_initializer()]
    outputs = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not node_set.issuperset(value.consumers())
    ]
    initializers = [value for value in external_values if value.is_initializer()]
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=initializers, opset_imports=model.opset_imports)
    submodel = ir.Model(view.clone(), ir_version=model.ir_version)
    runner = GraphRunner(serialize_model(submodel), concurrent_calls=get_worker_count(), use_arena=False)
    return _GraphPartition(list(map(get_name, inputs)), list(map(get_name, outputs)), runner)
