"""StyleGAN2's hyperparameters: NVlabs' configurations, and one for minutes on a CPU."""

import math

from .settings import SettingError, Settings

_COLUMNS = ("kimg", "batch", "channel_multiplier", "lr", "r1", "ema_kimg", "ema_ramp", "n_mlp")
_TABLE = {
    "stylegan2": (25000, 32, 2, 0.002, 10, 10, 0, 8),
    "paper256": (25000, 64, 1, 0.0025, 1, 20, 0, 8),
    "paper512": (25000, 64, 2, 0.0025, 0.5, 20, 0, 8),
    "paper1024": (25000, 32, 2, 0.002, 2, 10, 0, 8),
    "cifar": (100000, 64, 2, 0.0025, 0.01, 500, 0.05, 2),
    "small": (48, 8, 2, 0.014, 0.05, 10, 0.1, 2),
}
_FURTHER: dict[str, Settings] = {
    "cifar": {"path_regularize": 0, "mixing": 0, "d_arch": "plain"},
    "small": {  # on a CPU many small updates do best
        "path_regularize": 0,
        "mixing": 0,
        "size": (32, 32),
        "channel_max": 32,
        "latent": 64,
        "d_n_mlp": 0,
        "loss": "r3gan",
        "augment": False,
        "sched": "late_linear",
    },
}
_STDDEV_GROUPS = {"paper256": 8, "paper512": 8, "cifar": 32}  # the others have 4
PRESETS = ("auto", *_TABLE)


def preset(name: str, size: tuple[int, int], batch: int) -> Settings:
    """`auto` follows the image size and the batch that is used."""
    shared = {"mbstd": 0, "augment": True, "mirror": False}
    if name != "auto":
        return shared | dict(zip(_COLUMNS, _TABLE[name])) | _FURTHER.get(name, {})
    side = math.sqrt(size[0] * size[1])
    return shared | {
        "kimg": 25000,
        "batch": 2 ** int(math.log2(max(1, min(4096 / side, 32)))),  # NVlabs' for one GPU
        "channel_multiplier": 2 if side >= 512 else 1,
        "lr": 0.002 if side >= 1024 else 0.0025,
        "r1": 0.0002 * side**2 / batch,
        "ema_kimg": batch / 3.2,
        "ema_ramp": 0.05,
        "n_mlp": 2,
    }


def stddev_group(batch: int, given: int, preset: str | None) -> int:
    """The minibatch-stddev group: `given`, or the batch's largest divisor up to the preset's."""
    divisors = [size for size in range(1, batch + 1) if batch % size == 0]
    if given and given not in divisors:
        choices = ", ".join(map(str, divisors))
        raise SettingError("mbstd", f"{given} must divide --batch {batch}. Try {choices}.")
    return given or max(size for size in divisors if size <= _STDDEV_GROUPS.get(preset or "", 4))
