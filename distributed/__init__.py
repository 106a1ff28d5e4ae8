"""A small helper on `torch.distributed` that never hangs in silence. It imports nothing but torch: copy it freely."""

from .checkpoint import CheckpointError, load_checkpoint, save_checkpoint, unwrap
from .collective import all_gather, all_reduce, any_rank, broadcast, reduce_dict, synchronize
from .gradients import average_gradients
from .job import (
    abort,
    extra_time,
    get_local_rank,
    get_rank,
    get_world_size,
    init,
    is_primary,
    primary_only,
)
from .norm import SyncBatchNorm

__all__ = [
    "CheckpointError",
    "SyncBatchNorm",
    "abort",
    "all_gather",
    "all_reduce",
    "any_rank",
    "average_gradients",
    "broadcast",
    "extra_time",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init",
    "is_primary",
    "load_checkpoint",
    "primary_only",
    "reduce_dict",
    "save_checkpoint",
    "synchronize",
    "unwrap",
]
