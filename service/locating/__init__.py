"""Where objects are: boxes from class maps, or from OverFeat's regressor."""
