"""The readers behind `dataset.py` and `clips.py`, with one file for each kind of container."""
