"""Pictures of why a network answers as it does.

The kinds in `outside` need only a version's graphs and manifest; those in `inside` need torch.
Both pair a computation, from the modules beside them, with a picture from `drawing`.
"""
