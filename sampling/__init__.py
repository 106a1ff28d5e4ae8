"""The ways in which `sample.py` makes images. Each is a class whose fields are its flags."""

__all__: list[str] = []
