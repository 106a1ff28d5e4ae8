"""For jobs on several nodes: checkpoints on disks that they do not share, and restarts."""

import os
from contextlib import suppress
from pathlib import Path

import distributed as dist
from cli.ranks import check_same as check_same  # for users' scripts (docs/nodes.md)
from cli.ranks import rank_name
from distributed.checkpoint import replacing
from distributed.job import job
from errors import UserError

_NOTE = ".saved_elsewhere"


def note_checkpoint(folder: Path, checkpoint: Path, step: int) -> None:
    """On a node that cannot see rank 0's new checkpoint, leaves a note that says where it is."""
    if dist.get_local_rank() == 0 and not checkpoint.exists():
        assert job.watchdog is not None
        with suppress(dist.CheckpointError), replacing(folder / _NOTE) as file:
            file.write(f"{step} {job.watchdog.members[0].host}".encode())


def check_newest_is_on_rank_0(folder: Path, newest: int) -> None:
    """Refuses to start if another disk has a later step of this run than rank 0's has.

    `newest` is the last step of which this rank sees a checkpoint in `folder`, or 0.
    """
    noted = 0, ""
    with suppress(OSError, ValueError):
        number, host = (folder / _NOTE).read_text().split(" ", 1)
        noted = int(number), host
    ranks = dist.all_gather((newest, *noted))
    here = f"step {ranks[0][0]}" if ranks[0][0] else "no checkpoint"
    for rank, (seen, saved, host) in enumerate(ranks):
        if seen > ranks[0][0]:
            raise UserError(
                f"rank {rank} sees step {seen} in {folder}, but rank 0 sees {here}: their nodes do "
                f"not share that folder. Copy it from {rank_name(rank)} to rank 0's node."
            )
        if saved > ranks[0][0]:
            raise UserError(
                f"this run was saved at step {saved} in {folder} on {host}, but {rank_name(0)} "
                f"sees {here} there. Copy that folder to rank 0's node. To give up those steps "
                f"instead, delete {folder / _NOTE} where {rank_name(rank)} sees it."
            )


def restart_without_stopped_nodes() -> None:
    """Call after a save, on a rank that stops only because another rank got a signal.

    torchrun restarts only ranks that fail. So if it has several nodes and --max-restarts, this
    rank will exit with code 1.
    """
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    if job.watchdog and nodes > 1 and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        job.watchdog.wants_restart = True
        if dist.get_local_rank() == 0:
            print("Another node was stopped. Exit code 1 will make torchrun resume the run.")
