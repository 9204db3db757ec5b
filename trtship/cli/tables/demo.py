"""The prediction table of `demo`."""

from typing import TYPE_CHECKING

from trtship.cli.tables.rendering import TableColumn, print_table

if TYPE_CHECKING:
    from trtship.demo import DemoResult


def print_predictions(demo_result: "DemoResult") -> None:
    filenames = [path.name for path in demo_result.image_paths]
    columns = [TableColumn("image", "The sample image.", filenames, is_numeric=False)]
    for runner_name, results in demo_result.predictions.items():
        # An ImageNet label is a comma-separated list of synonyms.
        cells = [f"{result.confidence[0]:.3f} {result.labels[0].partition(',')[0]}" for result in results]
        legend = "The probability and the name of the top-1 class."
        columns.append(TableColumn(runner_name, legend, cells, is_numeric=False, can_wrap=True))
    print_table("Predictions", columns)
