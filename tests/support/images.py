"""Small images and datasets."""

import io
import json

import numpy as np

import media


def label(folder, rows, **more):
    (folder / "dataset.json").write_text(json.dumps({"labels": list(dict(rows).items()), **more}))
    return folder


def names(data):
    return [data.name(index) for index in range(len(data))]


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(data, channels=3):
    return np.asarray(media.decode(data, channels)).astype(float)
