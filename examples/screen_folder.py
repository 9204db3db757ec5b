"""Print the score and path of each image in which a classifier or a detector finds one label.

python examples/screen_folder.py fire.bundle uploads/ fire --threshold 0.5
"""

import argparse
import sys
from pathlib import Path

import trtship


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("directory", type=Path)
    parser.add_argument("label")
    parser.add_argument("--threshold", type=float, default=0.5)
    arguments = parser.parse_args()

    paths = sorted(path for path in arguments.directory.iterdir() if path.is_file())
    with trtship.load(arguments.bundle, confidence=arguments.threshold) as model:
        labels = model.description.labels
        if arguments.label not in labels:
            parser.error(f"The model has no label {arguments.label!r}. Use one of: {'; '.join(labels)}")
        for path, result in zip(paths, model.stream(paths, top_k=len(labels)), strict=True):
            if isinstance(result, trtship.Failure):  # the image was not screened, so it must not count as negative
                print(f"{path}: {result.message}", file=sys.stderr)
                continue
            score = result.confidence[result.class_id == labels.index(arguments.label)].max(initial=0)
            if score > arguments.threshold:
                print(f"{score:.2f} {path}")


if __name__ == "__main__":
    main()
