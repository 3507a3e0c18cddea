"""Dated tables of what was measured and decided."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cnnreg.cli.output import plain_fields, print_table

if TYPE_CHECKING:
    from cnnreg.registry.history import Event
    from cnnreg.registry.records import Attachment

_COMMON_FIELDS = ("data", "tta", "images")


def print_events(events: Iterable[Event]) -> None:
    print_table(("WHEN (UTC)", "WHO", "MODEL", "ACTION", "FROM", "TO", "NOTE"), map(_event_row, events))


def print_attachments(attachments: Iterable[Attachment]) -> None:
    rows = (
        (
            f"{each.created:%Y-%m-%d %H:%M:%S}",
            each.kind,
            *(each.result.get(name, "-") for name in _COMMON_FIELDS),
            _outcome(each.kind, each.result),
        )
        for each in attachments
    )
    print_table(("WHEN (UTC)", "MEASURED", "DATA", "PROTOCOL", "IMAGES", "RESULT"), rows)


def _event_row(event: Event) -> tuple[object, ...]:
    action: str = event.action
    if action in ("canary", "shadow"):
        action += f" {event.share:g}%"
    if event.default_tta or action == "default tta":
        action += f" ({event.default_tta or 'none'})"
    return (
        f"{event.time:%Y-%m-%d %H:%M:%S}",
        event.actor or "-",
        f"{event.name}@{event.alias}" if event.alias else event.name,
        action,
        event.source or "-",
        event.target or "-",
        event.note or "",
    )


def _outcome(kind: str, result: dict[str, Any]) -> str:
    match kind, result:
        case "evaluation", {"top1": float(top1), "top1_interval": [low, high]}:
            shares = {"balanced": result.get("balanced_accuracy"), "top-5": result.get("top5")}
            others = "".join(f", {name} {share:.1%}" for name, share in shares.items() if share is not None)
            return f"top-1 {top1:.1%} ({low:.1%} to {high:.1%}){others}"
        case "gate", {"alias": alias, "current": current, "candidate_top1": new, "current_top1": old}:
            verdict = "refused" if result.get("refusal") else "passed"
            return f"{verdict} for {alias}: top-1 {new:.1%} against {old:.1%} of {current}"
        case "tuning", {"thresholds": thresholds}:
            return f"thresholds: {plain_fields(thresholds)}"
    return plain_fields(
        {name: value for name, value in result.items() if name not in ("model", *_COMMON_FIELDS)}
    )
