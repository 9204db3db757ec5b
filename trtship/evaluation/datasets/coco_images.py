"""Finds the images of a COCO file, whose `file_name` entries may be paths or URLs on another machine."""

import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from trtship.errors import DatasetError
from trtship.evaluation.datasets.files import Split

log = logging.getLogger(__name__)


def find_images(json_path: Path, filenames: list[str]) -> list[Path]:
    """Resolve `filenames`, or else their longest distinct suffixes, against the one directory that has all of them.

    The search covers two levels below the directory of `json_path`, and below its parent if it is named `annotations`.
    """
    json_directory = json_path.absolute().parent
    roots = (
        [json_directory, json_directory.parent] if json_directory.name.lower() == "annotations" else [json_directory]
    )
    subdirectories = [path for root in roots for pattern in ("*/", "*/*/") for path in sorted(root.glob(pattern))]
    error = None
    for names in _generate_relative_names(filenames):
        missing = {
            directory: [name for name in names if not (directory / name).is_file()]
            for directory in (*roots, *subdirectories)
            if (directory / names[0]).is_file()
            and (names is filenames or not _is_other_split(filenames[0], names[0], directory))
        }
        if complete_directories := [directory for directory in missing if not missing[directory]]:
            directory = _select_directory(json_path, complete_directories, names[0])
            if names != filenames:
                log.info("Reading the file_name %r as %s, and the others likewise", filenames[0], directory / names[0])
            return [directory / name for name in names]
        if missing and not error:
            directory, missing_names = next(iter(missing.items()))
            error = DatasetError(
                f"{directory} is missing {len(missing_names)} of the images that {json_path} lists, "
                f"such as {missing_names[0]}.",
                remedy="Add the images, or remove their entries.",
            )
    raise error or DatasetError(
        f"The file_name {filenames[0]!r} of {json_path} was not found in {roots[-1]} or two levels below it.",
        remedy="Move the images there, with any directories that distinguish images of the same name.",
    )


def _generate_relative_names(filenames: list[str]) -> Iterator[list[str]]:
    """Yield `filenames`, and then ever shorter suffixes of them, as long as those still tell the images apart."""
    yield filenames
    for paths in dict.fromkeys((tuple(filenames), tuple(map(_decode_url, filenames)))):
        components = [[part for part in path.split("/") if part not in ("", ".", "..")] for path in paths]
        levels = zip(*(parts[:-1] for parts in components), strict=False)
        common_count = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        # Negative indices serve paths with different roots, such as Label Studio's upload directory of each project.
        for start in (*range(common_count + 1), *range(-max(map(len, components)), 0)):
            names = ["/".join(parts[start:]) for parts in components]
            if len(set(names)) == len(set(filenames)):
                yield names


def _decode_url(url: str) -> str:
    """Return the path in `url`. Label Studio serves local storage as /data/local-files/?d=PATH."""
    return unquote(re.sub(r"^.*\?d=", "", url).partition("?")[0]).replace("\\", "/")


def _is_other_split(filename: str, suffix: str, directory: Path) -> bool:
    """Return whether `filename` names one split, and `directory / suffix` another. Splits often reuse file names."""
    recorded_names, local_names = (
        {name for split in Split for part in path.parent.parts[-2:] if (name := _find_split_name(split, part))}
        for path in (Path(_decode_url(filename)), directory / suffix)
    )
    return bool(recorded_names and local_names) and recorded_names.isdisjoint(local_names)


def _find_split_name(split: Split, directory_name: str) -> str | None:
    """Return the first letters of `directory_name`, which `val` and `valid` share, if it is a name of `split`."""
    return directory_name[:3].lower() if split.select_path([Path(directory_name)]) else None


def _select_directory(json_path: Path, directories: list[Path], first_name: str) -> Path:
    # Keyed by the resolved path, so that a symbolic link does not count as a second directory.
    directories = list({(directory / first_name).resolve(): directory for directory in directories}.values())
    # Splits often use the same file names, and then only the name of the JSON file identifies the split.
    directories = [
        directory
        for directory in directories
        if directory == json_path.absolute().parent or directory.name.lower() in json_path.stem.lower()
    ] or directories
    if len(directories) > 1:
        raise DatasetError(
            f"Both {directories[0]} and {directories[1]} contain the images that {json_path} lists.",
            remedy=f"Move {json_path.name} into the directory that it describes.",
        )
    return directories[0]
