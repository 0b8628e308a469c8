"""Defines the base of every JSON body that a client sends."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from msgspec import Struct


class Shape(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Represents a body whose fields are validated by name, as `validate` describes."""

    # Parameters of other servers that are refused, except with these values, which have no effect.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = MappingProxyType({})
    ignored: ClassVar[tuple[str, ...]] = ()  # hints, and settings of machinery that Shardline does not have
    synonyms: ClassVar[Mapping[str, str]] = MappingProxyType({})  # other servers' names for fields, which are refused
    nested: ClassVar[Mapping[str, type["Shape"]]] = MappingProxyType({})  # fields that are checked in the same way
    most_in_list: ClassVar[int] = 0  # if it is nested as a list, the most items that the list may have

    @classmethod
    def check_fields(cls, fields: dict[str, Any]) -> None:
        """Raises ApiError for a mistake that converting the fields would hide. A subclass may override it."""
