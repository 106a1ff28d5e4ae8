"""`TrainingParser`, which has the flags that all trainers share. The flag types are here too."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress

import dataset
import media
from cli.flags import *  # noqa: F403  (scripts write flags.weight, flags.Switch and so on)
from cli.flags import (
    Flags,
    Parser,
    Switch,
    add_config_flag,
    add_match_flag,
    duration,
    length,
    natural,
    positive,
    rate,
    size,
    up_to,
    weight,
)
from errors import UserError
from sources.options import ReadOptions

from .schedule import SCHEDULES

Defaults = Callable[[argparse.Namespace], Flags]

# These apply to one launch. Every other flag, including a user's own, is stored with the run.
UNSTORED = {
    *("path", "out", "ckpt", "finetune", "device", "workers", "compile", "timeout", "time_limit"),
    *("tensorboard", "wandb", "dry_run", "n_gpu", "dist_url", "local_rank", "kinds_file"),
    *("decoded_gb", "shard", "config", "match_classes", "discard"),
}
_FEATURES = "feature network for --val: none, inception, a timm name, or i3d (docs/evaluation.md)"
_PRECISIONS = ("off", "bf16", "fp16")
LENGTHS = ("iter", "epoch", "kimg")


def _amp(text: str) -> str:
    """It also takes Apex's levels, as upstream does."""
    return {"O0": "off", "O1": "fp16", "O2": "fp16"}.get(text, text)


class TrainingParser(Parser):
    """The flags of every training script, which adds its own to `architecture` and `recipe`.

    kind: the model's name in checkpoints and in the default run folder.
    demo: defaults for the data named `demo`.
    variant: a flag whose value is also part of the default run folder's name.
    defaults: the script's defaults for `batch`, `lr`, and one of `iter`, `epoch` and `kimg`.
    """

    def __init__(
        self,
        description: str | None,
        kind: str,
        demo: Flags,
        variant: str | None = None,
        **defaults: object,
    ) -> None:
        super().__init__(description)
        self.kind = kind
        self.demo = demo
        self.variant = variant
        self._rules: list[Defaults] = []
        self._has_pictures = False
        self.add_argument("path", nargs="?", metavar="DATA", help="training data (default: a demo)")
        self.architecture = self.add_argument_group("architecture (taken from a checkpoint)")
        self.recipe = self.add_argument_group("recipe (taken from a checkpoint unless typed)")

        add = self.recipe.add_argument
        add("--batch", type=up_to(2**20), help="global batch size, over all ranks together")
        add(
            "--micro_batch",
            type=natural,
            default=0,
            help="samples per forward pass, for gradient accumulation; 0 chooses",
        )
        add("--lr", type=rate, help="learning rate")
        add("--seed", type=natural, default=0, help="for the weights, the data order and all noise")
        add("--amp", type=_amp, choices=_PRECISIONS, default="off", help="mixed precision")
        add("--deterministic", action=Switch, help="bit-identical results on any number of ranks")

        add = self.add_argument_group("length of the whole run (give one)").add_argument
        add("--iter", type=positive, help="steps")
        add("--epoch", type=length, help="passes over the data")
        add("--kimg", type=length, help="thousands of samples")

        add = self.add_argument_group("the run").add_argument
        add("--out", metavar="DIR", help=f"the run folder (default: runs/{kind}-DATA)")
        add("--ckpt", metavar="FILE", help="resume from this checkpoint")
        add("--finetune", metavar="FILE", help="take this file's weights and start at step 0")
        add_config_flag(add)
        add_match_flag(add)
        add("--discard", action="append", metavar="NAME", help="resume without this saved state")
        add("--val", metavar="DATA", help="validation data; the best step is kept as best.pt")
        add("--no-val", dest="val", action="store_const", help="resume without the run's --val")
        add("--features", metavar="NAME", default="none", help=_FEATURES)
        add("--save_every", type=natural, default=1000, help="steps; the last is always saved")
        add("--keep", type=natural, default=5, help="newest checkpoints to keep; 0 keeps all")
        add(
            "--keep_older", type=positive, default=4, help="older ones to keep, spread over the run"
        )
        add("--sample_every", type=natural, default=500, help="steps; 0 writes no sample grids")
        add("--log_every", type=positive, default=10, help="steps")
        add("--eval_every", type=natural, default=1000, help="steps; the last is always validated")
        add("--time_limit", type=duration, help="save and stop after this long: 90m, 4h, 3:50:00")
        add("--decoded_gb", type=weight, default=2, help="GiB of memory to cache decoded data in")
        add("--compile", action="store_true", help="use torch.compile")
        add("--shard", action="store_true", help="split the optimiser's state among the ranks")
        add("--tensorboard", action="store_true", help="also log to TensorBoard")
        add("--wandb", action="store_true", help="also log to Weights & Biases")
        add("--dry_run", action="store_true", help="check everything, print the plan, and exit")
        self.add_launch_flags()
        self.set_defaults(**defaults)

    def set_defaults(self, **defaults: object) -> None:
        super().set_defaults(**defaults)
        for action in self._actions:  # argparse's own copy of them would count as typed
            self._defaults.pop(action.dest, None)

    def add_defaults(self, rule: Defaults) -> None:
        """`rule(args)` returns defaults that depend on other flags. A preset wins over them."""
        self._rules.insert(0, rule)

    def add_presets(self, names: Sequence[str], rule: Defaults) -> None:
        """Add `--cfg`. `rule(args)` returns the defaults of the preset `args.cfg`."""
        self.recipe.add_argument("--cfg", "--preset", choices=names, help="a preset of defaults")
        self._rules.append(rule)

    def fill(self, args: argparse.Namespace) -> Flags:
        """The defaults from all rules and presets."""
        return {name: value for rule in self._rules for name, value in rule(args).items()}

    def fit_size(self, args: argparse.Namespace) -> Flags:
        """A smaller default for `--size`, if the one in `args` would enlarge the data."""
        if not self._has_pictures:
            return {}
        default_size = dataset.default_size
        if getattr(args, "frames", None):
            import clips

            default_size = clips.default_size
        side = min(args.size)
        with suppress(UserError):  # the script may have its own reader; if not, it fails later
            found = default_size(args.path, side, ReadOptions.of(args))
            return {} if found == (side, side) else {"size": found}
        return {}

    def add_picture_flags(self, resample: str, mirror: bool = False) -> None:
        """The flags that `dataset.Pictures` takes."""
        self._has_pictures = True
        add = self.architecture.add_argument
        text = "64, or 64x96 for height and width; smaller data lowers the default"
        add("--size", type=size, default="256", help=text)
        add("--channels", type=int, choices=(1, 3, 4), default=3, help="grey, RGB or RGBA")
        add = self.recipe.add_argument
        add("--crop", choices=media.CROPS, default="center", help="how to crop; adm is as in ADM")
        add("--resample", choices=media.FILTERS, default=resample, help="the resize filter")
        add("--mirror", action=Switch, default=mirror, help="random horizontal flips")

    def add_data_flags(self, video: bool = False, source: bool = False) -> None:
        super().add_data_flags(video, source)
        add = self.add_argument_group("reading the validation data").add_argument
        add("--val_split", metavar="NAME", help="validate on this split of --val, or else of DATA")
        if source:
            add(
                "--val_source",
                metavar="DATA",
                help="the source images of --val (default: --source)",
            )

    def add_schedule_flags(self, warmup: int = 0, decay: str | None = None) -> None:
        """The flags of `training.learning_rate`. `--decay_lr` picks the schedule `decay`."""
        add = self.recipe.add_argument
        add("--sched", choices=SCHEDULES, default="none", help="learning-rate schedule")
        add("--warmup", type=natural, default=warmup, help="steps of linear learning-rate warm-up")
        if decay:
            for flag, name in {"--decay_lr": decay, "--no-decay_lr": "none"}.items():
                add(flag, dest="sched", action="store_const", const=name, help=f"--sched {name}")
