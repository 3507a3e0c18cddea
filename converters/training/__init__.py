"""Training by the papers' recipes, and fine-tuning. `run.train` is the way in."""
