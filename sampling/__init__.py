"""The functions behind sample.py, with a file for each family of models (docs/sampling.md)."""
