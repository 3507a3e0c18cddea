"""Batch scoring: many images in, one table out, whatever happens on the way.

    sources ─▶ units ─▶ reading ─▶ scorer ─▶ parts in the ledger ─▶ outputs

`job.score` runs it all. A unit is named by what it holds, and a part by its place in its unit, so a job
resumes by listing its source again and skipping what the ledger has.
"""
