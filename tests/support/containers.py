"""One small dataset in each container."""

import io
import json
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dataset import Pictures
from errors import UserError
from sources.options import ReadOptions

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), dtype=np.uint8)
LABELS, CAPTIONS = [0, 1] * 4, [f'café, "no. {n}"' for n in range(8)]
HUGGING_FACE = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["red", "blue"]}}


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PNGS = list(map(png, PIXELS))


def tar_bytes(files, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in files.items():
            member, data = tarfile.TarInfo(name), data.encode() if isinstance(data, str) else data
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def save(files, folder="data"):
    for name, data in files.items():
        os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
    return folder


def shard(numbers, **sidecars):
    sidecars = sidecars or {"cls": [f"{x}\n" for x in LABELS], "txt": CAPTIONS}
    return tar_bytes({f"{n:04d}.{key}": x[n] for n in numbers for key, x in ({"png": PNGS} | sidecars).items()})


def shards(**sidecars):
    return save({f"train-00000{n}.tar": shard(range(4 * n, 4 * n + 4), **sidecars) for n in (0, 1)}, "shards")


def parquet(part=slice(None), features=HUGGING_FACE, **columns):
    columns = {"image": [{"bytes": x, "path": None} for x in PNGS], "label": LABELS, "text": CAPTIONS} | columns
    table = pa.table({name: values[part] for name, values in columns.items() if values})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, file := io.BytesIO(), row_group_size=3, write_page_checksum=True)
    return file.getvalue()


def with_metadata(text=None, name="metadata.jsonl"):
    rows = [{"file_name": f"{n}.png", "label": LABELS[n], "text": CAPTIONS[n]} for n in range(8)]
    return save({f"{n}.png": x for n, x in enumerate(PNGS)} | {name: text or "\n".join(map(json.dumps, rows))})


def container(kind):
    if kind in ("folder", "zip", "tar"):
        return with_metadata() if kind == "folder" else shutil.make_archive("all", kind, ".", with_metadata())
    if kind == "parquet":
        return save({"data/train-0.parquet": parquet(slice(5)), "data/train-1.parquet": parquet(slice(5, 8))}, "repo")
    if kind in ("savez", "savez_compressed"):
        getattr(np, kind)("a.npz", PIXELS, np.array(LABELS), mu=np.zeros(5), sigma=np.zeros((5, 5)))
        return "a.npz"
    return shards() + kind.removeprefix("shards")


def load(path, labels=True, held_out=None, **options):
    return Pictures(path, (16, 16), labels=labels, held_out=held_out, options=ReadOptions(**options))


def labels_of(data):
    return [data.label(n) for n in range(len(data))]


def captions_of(data):
    return [data.caption(n) for n in range(len(data))]


def pixels_of(data):
    return np.stack([image.permute(1, 2, 0) for image, _ in data])


def refused(words, path, **options):
    with pytest.raises(UserError, match=words) as error:
        captions_of(load(path, **options))
    return str(error.value)
