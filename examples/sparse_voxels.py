"""Example: SyncBatchNorm on sparse 3D data, where a rank may have no voxels left.

Each coarse-to-fine stage normalises its voxels over all ranks, and subdivides the occupied ones.
A rank that returns as soon as it has none skips the next stage's SyncBatchNorm. In plain PyTorch
the other ranks would wait there for ever.

    torchrun --nproc_per_node=2 examples/sparse_voxels.py --early_return   # reports the bug
    torchrun --nproc_per_node=2 examples/sparse_voxels.py                  # trains
    python examples/sparse_voxels.py                                       # prints the same losses
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import distributed as dist

SCENES, STAGES = 6, 3
CORNERS = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)


def scene(step: int, index: int) -> Tensor:
    """Eight voxels as rows of (position, ball centre, ball radius). Half the scenes are empty."""
    centre = torch.rand(3, generator=torch.Generator().manual_seed(step * SCENES + index)) - 0.5
    radius = torch.tensor([0.5 if index < SCENES // 2 else -1.0])
    return torch.cat([CORNERS / 2, torch.cat([centre, radius]).expand(8, 4)], 1)


def loss_sum(stages: nn.ModuleList, voxels: Tensor, early_return: bool) -> Tensor:
    loss = voxels.new_zeros(())
    for level, stage in enumerate(stages):
        if early_return and len(voxels) == 0:
            return loss  # the bug: this rank decides alone
        if not early_return and not dist.any_rank(len(voxels) > 0):
            return loss  # the fix: all ranks leave together; until then an empty one passes 0 rows

        half = 0.5 ** (level + 1)
        occupied = (voxels[:, :3] - voxels[:, 3:6]).norm(dim=1) < voxels[:, 6] + half
        logits = stage(voxels).squeeze(1)
        error = F.binary_cross_entropy_with_logits(logits, occupied.float(), reduction="sum")
        loss = loss + error / 8 ** (level + 1)
        offsets = F.pad(CORNERS * half / 2, (0, 4)).to(voxels)
        voxels = (voxels[occupied, None] + offsets).flatten(0, 1)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--early_return", action="store_true", help="run the version with the bug")
    args = parser.parse_args()
    device, ranks = dist.init(), dist.get_world_size()

    torch.manual_seed(0)
    stages = nn.ModuleList(
        nn.Sequential(
            nn.Linear(7, 32, bias=False), dist.SyncBatchNorm(32), nn.ReLU(), nn.Linear(32, 1)
        )
        for _ in range(STAGES)
    ).to(device)
    optimizer = torch.optim.SGD(stages.parameters(), lr=0.1, momentum=0.9)

    for step in range(41):
        scenes = torch.stack([scene(step, index) for index in range(SCENES)])
        voxels = scenes.tensor_split(ranks)[dist.get_rank()].flatten(0, 1).to(device)
        # Scaled so that the mean over the ranks is the mean over all scenes.
        loss = loss_sum(stages, voxels, args.early_return) * ranks / SCENES
        optimizer.zero_grad()
        loss.backward()
        dist.average_gradients(stages)
        optimizer.step()

        mean = dist.reduce_dict({"loss": loss})["loss"]
        if step % 10 == 0 and dist.is_primary():
            print(f"step {step}: loss {mean:.5f}")


if __name__ == "__main__":
    main()
