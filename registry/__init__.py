"""Versioned models: an SQL index over content-addressed files."""
