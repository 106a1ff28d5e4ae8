"""The stored checkpoints in tests/formats."""

from support.jobs import ROOT

FILES = {kind: ROOT / f"tests/formats/{kind}/checkpoint/000002.pt" for kind in ("vqvae", "pixelsnail", "gan")}

FILES["magvit"] = ROOT / "tests/formats/magvit.pt"
