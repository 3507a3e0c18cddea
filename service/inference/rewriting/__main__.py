"""`FORM GRAPH TARGET SIDE`: write a graph's prepared form, or nothing if it would gain nothing."""

import shutil
import sys
from pathlib import Path

from cnnreg.service.inference.prepared import COUNT, FOR_GPU

form, graph, target, side = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
# For a small graph, importing is most of the time, so each form imports only its own.
if form == FOR_GPU:
    from cnnreg.service.inference.rewriting.half import to_half_precision

    target.write_bytes(to_half_precision(graph))
elif form == COUNT:
    from cnnreg.service.inference.rewriting.counting import multiply_adds

    target.with_name(COUNT).write_text(str(multiply_adds(graph)))
else:
    from cnnreg.service.inference.rewriting.checking import same_answers
    from cnnreg.service.inference.rewriting.cpu import rewrite

    if rewrite(graph, target) and not same_answers(graph, target, side):
        shutil.rmtree(target.parent)
        target.parent.mkdir()
