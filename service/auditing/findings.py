"""What an audit finds."""

from dataclasses import dataclass, field

import msgspec

from cnnreg.datasets import Sample

WRONG_LABEL, TINY_CLASS, UNREADABLE = "likely wrong label", "tiny class", "unreadable"
ACROSS_CLASSES, ACROSS_SPLITS, COPY = "copy in another class", "copy in another split", "copy"


@dataclass(slots=True)
class Finding:
    """About one image, which may have no problem."""

    sample: Sample
    label: str  # its class, in the commonest spelling
    problems: list[str] = field(default_factory=list)
    doubt: float = float("-inf")
    label_probability: float | None = None  # None where its label can't be judged
    suggested_class: str | None = None  # only where another class is likelier
    suggested_probability: float | None = None
    copy_group: int | None = None
    error: str | None = None


class AuditSummary(msgspec.Struct, kw_only=True):
    data: str
    model: str  # whose features were used
    images: int
    classes: dict[str, dict[str, int]]  # readable images, by class and split
    wrong_labels: int
    copies: int  # images that have one,
    copies_across_classes: int  # in another class,
    copies_across_splits: int  # or in another split
    tiny_classes: list[str]
    unreadable: int
    remarks: list[str]  # what the reader left out or assumed


@dataclass(frozen=True)
class Audit:
    summary: AuditSummary
    findings: list[Finding]  # the most doubtful label first
