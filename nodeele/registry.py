"""Registries of named components, which other packages extend through entry points."""

import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from pkgutil import resolve_name

from nodeele.errors import InputError

# Two threads that import packages with circular imports, such as scikit-learn, can deadlock.
IMPORT_LOCK = threading.RLock()


class Registry[Component](Mapping[str, Component]):
    """A mapping from names to components that are imported on first access.

    Args:
        entry_point_group: The group in which other packages register, such as `nodeele.metrics`.
        built_in_references: The `module:attribute` of each built-in component, by name. An entry
            point cannot replace a built-in component.
    """

    def __init__(self, entry_point_group: str, built_in_references: Mapping[str, str]) -> None:
        self._entry_point_group = entry_point_group
        self.built_in_references = built_in_references

    @cached_property
    def plugin_references(self) -> dict[str, str]:
        """The `module:attribute` of each component of an installed package, by name."""
        # The scan takes tens of milliseconds, so built-in names are resolved without it.
        from importlib.metadata import entry_points

        return {
            entry.name: f"{entry.module}:{entry.attr or ''}"
            for entry in sorted(entry_points(group=self._entry_point_group), key=lambda e: e.name)
            if entry.name not in self.built_in_references
        }

    def __contains__(self, name: object) -> bool:
        return name in self.built_in_references or name in self.plugin_references

    def __iter__(self) -> Iterator[str]:
        yield from self.built_in_references
        yield from self.plugin_references

    def __len__(self) -> int:
        return len(self.built_in_references) + len(self.plugin_references)

    def __getitem__(self, name: str) -> Component:
        with IMPORT_LOCK:
            if name in self.built_in_references:
                return resolve_name(self.built_in_references[name])
            reference = self.plugin_references[name]
            try:
                return resolve_name(reference)
            except Exception as error:
                raise InputError(
                    f"Cannot load the plug-in {name!r} ({reference}) of the entry point group "
                    f"{self._entry_point_group}: {type(error).__name__}: {error}"
                ) from error
