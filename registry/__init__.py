"""Versioned models: an SQL index over content-addressed files."""

from typing import TYPE_CHECKING

from cnnreg.registry.records import Route, Summary, Version

__all__ = ["Registry", "Route", "Summary", "Version"]

if TYPE_CHECKING:
    from cnnreg.registry.core import Registry
else:

    def __getattr__(name):
        # Clients need references and manifests but not SQLAlchemy, which is slow to import.
        if name != "Registry":
            raise AttributeError(name)
        from cnnreg.registry.core import Registry

        return Registry
