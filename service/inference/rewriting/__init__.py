"""Making prepared graphs, in a process of their own."""
