"""Which versions were made from which."""

import msgspec
from sqlalchemy import select

from cnnreg.registry import index
from cnnreg.registry.core import Registry
from cnnreg.registry.manifest import Origin
from cnnreg.registry.records import Version
from cnnreg.registry.schema import versions


class _Descent(msgspec.Struct):
    origin: Origin


def children(registry: Registry, parent: Version) -> list[str]:
    """List the versions that were trained or quantized from this one, oldest first."""
    query = (
        select(versions.c.name, versions.c.number, versions.c.manifest)
        .where(index.LIVE, versions.c.manifest.contains(f'"parent":"{parent}"', autoescape=True))
        .order_by(versions.c.created)
    )
    with registry.database.reading() as connection:
        rows = connection.execute(query).all()
    # SQLite's match ignores case, and names don't.
    return [
        f"{name}:{number}"
        for name, number, manifest in rows
        if msgspec.json.decode(manifest, type=_Descent).origin.parent == str(parent)
    ]
