"""What the console shows of the registry: only ever the versions that this server answers for."""

import asyncio
from collections.abc import Callable
from datetime import datetime
from itertools import groupby

from msgspec import Struct

from cnnreg.errors import NotFoundError
from cnnreg.registry import Summary, history, lineage
from cnnreg.registry.history import Event
from cnnreg.registry.index import GATE
from cnnreg.registry.manifest import Manifest
from cnnreg.registry.records import Attachment
from cnnreg.registry.references import DEFAULT_ALIAS, check_name
from cnnreg.service.http.endpoints import Call
from cnnreg.service.requests.ensemble import one_model

MAX_EVENTS = 200


class ModelRow(Struct):
    """One name, in the list of all."""

    name: str
    numbers: list[int]
    usual: Summary  # the version that the bare name means, or else the newest
    aliased: list[Summary]  # those that an alias points at, in any role
    changed: datetime


class Versions(Struct):
    versions: list[Summary]
    history: list[Event]


class Details(Struct):
    summary: Summary
    manifest: Manifest
    parent: str | None  # if this server has it
    children: list[str]
    attachments: list[Attachment]
    history: list[Event]
    has_prod: bool  # whether the name has that alias, as far as this server shows


async def models(call: Call) -> list[ModelRow]:
    changes = await asyncio.to_thread(history.last_changes, call.context.settings.registry)
    by_name = groupby(await _served(call), lambda each: each.name)
    return [_model(list(versions), changes.get(name)) for name, versions in by_name]


async def model(call: Call) -> Versions:
    check_name(name := call.path["name"])
    if not (versions := await _served(call, name)):
        raise NotFoundError(f"this server has no model {name!r}")
    return Versions(versions, await _history(call, name, await _visibility(call)))


async def version(call: Call) -> Details:
    registry, is_visible = call.context.settings.registry, await _visibility(call)
    (found,) = (await call.gateway.resolve(one_model(call.path["reference"], "be described"))).versions
    summary, attachments, children = await asyncio.to_thread(
        lambda: (registry.summary(found), registry.attachments(found), lineage.children(registry, found))
    )
    parent = found.manifest.origin.parent
    return Details(
        summary,
        found.manifest,
        parent if parent and is_visible(parent) else None,
        list(filter(is_visible, children)),
        [each for each in attachments if each.kind != GATE or is_visible(each.result["current"])],
        await _history(call, str(found), is_visible),
        any(DEFAULT_ALIAS in each.aliases for each in await _served(call, found.name)),
    )


def _model(versions: list[Summary], changed: datetime | None) -> ModelRow:
    usual = max(versions, key=lambda each: (DEFAULT_ALIAS in each.aliases, each.trained, each.number))
    aliased = [each for each in versions if each.aliases or each.canaries or each.shadows]
    return ModelRow(usual.name, [each.number for each in versions], usual, aliased, changed or usual.created)


async def _served(call: Call, name: str | None = None) -> list[Summary]:
    settings = call.context.settings
    if not settings.references:  # then the worker needn't pause its batches to list the whole registry
        return await asyncio.to_thread(settings.registry.versions, name)
    return [each for each in await call.gateway.versions() if name in (None, each.name)]


async def _visibility(call: Call) -> Callable[[str], bool]:
    """Make a test of whether an exact reference may be shown. A name that is served whole has a past, too."""
    if not (references := call.context.settings.references):
        return lambda _: True
    served = set(map(str, await call.gateway.versions()))
    return lambda exact: exact in served or exact.partition(":")[0] in references


async def _history(call: Call, reference: str, is_visible: Callable[[str], bool]) -> list[Event]:
    """The newest events that name no hidden version."""
    settings = call.context.settings
    last = None if settings.references else MAX_EVENTS  # hidden ones mustn't crowd out the rest
    return [
        event
        for event in await asyncio.to_thread(history.events, settings.registry, reference, last=last)
        if all(is_visible(f"{event.name}:{number}") for number in (event.source, event.target) if number)
    ][-MAX_EVENTS:]
