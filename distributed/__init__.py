"""Multi-GPU and multi-node helpers on `torch.distributed`, with a watchdog against silent hangs.

This folder imports only torch, so it can be copied into another repository.
"""
# ruff: noqa: F401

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
