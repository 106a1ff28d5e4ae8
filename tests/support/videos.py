"""Writing and reading small videos."""

from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image, ImageSequence

from clips import Clips
from video import save_video

CODECS = {".avi": "mpeg4", ".webm": "libvpx-vp9", ".wmv": "wmv2"} | dict.fromkeys(
    [".mpg", ".vob", ".mxf"], "mpeg2video"
)


def write_movie(path, frames, codec="libx264", times=None, muxer=None, prepare=lambda stream: None, pixels="yuv420p"):
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, 25)
        stream.height, stream.width, stream.pix_fmt, stream.gop_size = *frames[0].shape[:2], pixels, 10
        stream.codec_context.qmin, stream.codec_context.qmax = 1, 4
        stream.options = {"lossless": "1", "qmin": "0", "qmax": "40"} if "vp9" in codec else {}
        stream.options = {"qmin": "0", "qmax": "40", "b": "1M"} if codec == "libvpx" else stream.options
        prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def counting(count):
    """Frames whose grey level tells their number."""
    return [np.full((16, 16, 3), 4 * index, np.uint8) for index in range(count)]


def numbers(clip):
    return (clip.float().mean((0, 2, 3)) / 4).round().long().tolist()


def write_frames(folder, frames):
    folder.mkdir(parents=True)
    for index, pixels in enumerate(frames):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder


def write(path, frames, times=None):
    if path.suffix in (".gif", ".webp"):
        save_video((torch.from_numpy(x).permute(2, 0, 1) / 127.5 - 1 for x in frames), path)
        return path
    return (
        write_movie(path, frames, CODECS.get(path.suffix, "libx264"), times)
        if path.suffix
        else write_frames(path, frames)
    )


NOISE = list(np.random.RandomState(0).randint(0, 255, (30, 32, 32, 3), np.uint8))


def read_back(path):
    if path.suffix == ".mp4":
        with av.open(path) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            return np.stack(frames), float(container.streams.video[0].average_rate)
    with Image.open(path) as image:
        frames, times = zip(*((np.array(x.convert("RGB")), x.info["duration"]) for x in ImageSequence.Iterator(image)))
    return np.stack(frames), 1000 * len(times) / sum(times)


class ClipTensors(Clips):
    """Each sample without its label."""

    def __getitem__(self, index):
        return super().__getitem__(index).input
