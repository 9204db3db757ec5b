"""The base class of every record that is stored as JSON, and its compatibility rules."""

import msgspec


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A JSON record. Every field added after a release needs a default, so that older files still parse.

    An unknown field is an error, so that an older runtime never ignores a setting that would change its results.
    """


def is_unknown_feature(error: Exception) -> bool:
    """Return whether parsing failed on a field, a head kind or an enum value that a later release may have added."""
    markers = ("Object contains unknown field", "Invalid value", "Invalid enum value")
    return isinstance(error, msgspec.ValidationError) and str(error).startswith(markers)
