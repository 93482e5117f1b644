"""The papers' metrics and baselines."""
