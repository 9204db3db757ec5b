"""Finds a model's weights in the state dict of a module that wraps it, such as a LightningModule."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor

from trtship.errors import ExportError, format_truncated_list

log = logging.getLogger(__name__)

# Words in the keys of state that a wrapper does not use for inference.
_LOSS_PATTERN = re.compile(r"(?<![a-z])(loss(es|fn|func)?|criterion|criteria|crit)(?![a-z])", re.IGNORECASE)
_STATISTIC_PATTERN = re.compile(
    r"(?<![a-z])(metrics?|acc|accuracy|f1|auc|auroc|precision|recall|confmat|confusion|top[15k]|train|val|valid|test"
    r"|(class|pos)_weights?|n_averaged|steps?|epochs?)(?![a-z])",
    re.IGNORECASE,
)


def remove_key_prefix(state: Mapping[str, Tensor], model_keys: Collection[str], path: Path | str) -> dict[str, Tensor]:
    """Return the entries under the prefix that has all of `model_keys`, without it. Return all if no prefix does.

    Raises:
        ExportError: Several prefixes fit, or an entry outside the prefix is neither a loss nor a metric. It may belong
            to a layer that the wrapper applies, such as a head or a normalization.
    """
    required_keys = [key for key in model_keys if not key.endswith("num_batches_tracked")]
    if not required_keys or state.keys() <= set(model_keys):
        return dict(state)
    candidates = [key.removesuffix(required_keys[0]) for key in state if key.endswith(required_keys[0])]
    prefixes = [prefix for prefix in candidates if all(prefix + key in state for key in required_keys)]
    if not prefixes:
        return dict(state)
    prefix = prefixes[0]
    if len(prefixes) > 1:
        raise ExportError(
            f"--weights {path} has the model's weights under {len(prefixes)} key prefixes, "
            f"{format_truncated_list(map(repr, prefixes))}; expected one.",
            remedy=f"Save only the model to deploy: {_format_extraction(max(prefixes))}",
        )
    roots = {key.partition(".")[0] for key in model_keys}
    ignored_keys = [
        key
        for key, value in state.items()
        if key.removeprefix(prefix).partition(".")[0] not in roots and _is_training_state(key, value, prefix)
    ]
    if unknown_keys := [key for key in state if not key.startswith(prefix) and key not in ignored_keys]:
        raise ExportError(
            f"--weights {path} has the model under the key prefix {prefix!r}, and also "
            f"{format_truncated_list(unknown_keys)}; expected only losses and metrics outside the prefix.",
            remedy="If inference uses those entries, build the whole model in a function, and pass file.py:factory as "
            f"MODEL. Otherwise remove them: {_format_extraction(prefix)}",
        )
    if prefix:
        log.info("Removed the prefix %r from the keys of %s", prefix, path)
    if ignored_keys:
        log.info("Ignored the loss and metric state in %s: %s", path, format_truncated_list(ignored_keys))
    return {key.removeprefix(prefix): value for key, value in state.items() if key not in ignored_keys}


def _is_training_state(key: str, value: Tensor, prefix: str) -> bool:
    """A loss may have layers of its own. A metric does not, so `metric_fc.weight` is part of the model."""
    name = key.removeprefix(prefix)
    is_layer_weight = value.ndim > 1 and name.endswith("weight")
    return bool(_LOSS_PATTERN.search(name) or (_STATISTIC_PATTERN.search(name) and not is_layer_weight))


def _format_extraction(prefix: str) -> str:
    entries = f"k.removeprefix({prefix!r}): v for k, v in state_dict.items() if k.startswith({prefix!r})"
    return f"torch.save({{{entries}}}, path)"
