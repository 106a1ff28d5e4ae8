"""What the configs of the VQ-VAE and of MagViT2 both demand. A message begins with the field at fault."""

import math
from collections.abc import Sequence


def check_size(size: Sequence[int], cell: int, what: str) -> None:
    if any(side < cell or side % cell for side in size):
        sizes = ([cell * max(1, to(side / cell)) for side in size] for to in (math.floor, math.ceil))
        given, *near = ("x".join(map(str, dict.fromkeys(sides))) for sides in (size, *sizes))
        near_text = " or ".join(dict.fromkeys(near))
        raise ValueError(f"size {given} is not a multiple of {cell}, the pixels under {what}. Try {near_text}.")


def check_quantizer(quantizer: str, bits: int, levels: Sequence[int]) -> None:
    if quantizer not in ("vq", "fsq", "lfq"):
        raise ValueError(f"quantizer must be vq, fsq or lfq, not {quantizer}.")
    if not 1 <= bits <= 24:
        raise ValueError(f"bits must be from 1 to 24, not {bits}: the batch entropy visits every code.")
    if min(levels, default=0) < 2 or math.prod(levels) > 2**24:
        raise ValueError("levels must each be at least 2, with a product of at most 2^24. Try 8,8,8 or 8,8,8,5,5,5.")
