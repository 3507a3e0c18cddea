"""Training OverFeat's box regressor, or a detector, on a version's frozen features."""
