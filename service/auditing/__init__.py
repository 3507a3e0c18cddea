"""Finding what is wrong with a data set before training on it.

`run` reads the images and their features, `labels` and `copies` judge them, and `report` writes the results.
"""

from cnnreg.service.auditing.findings import Audit, AuditSummary
from cnnreg.service.auditing.run import audit

__all__ = ["Audit", "AuditSummary", "audit"]
