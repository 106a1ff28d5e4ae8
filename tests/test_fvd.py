"""The distance between sets of clips."""

import shutil

import pytest
import torch
from support.scoring import CPU, Payload, isolated, on_one_and_three_ranks, score, score_as_job  # noqa: F401
from support.videos import ClipTensors

import media
from clips import Clips
from dataset import Pictures
from errors import UserError
from metrics import Scorer, networks
from metrics.i3d import I3D
from video import save_video

CAMERA = """
    import torch
    from clips import Clips
    from model import KINDS, Kind

    class Camera(torch.nn.Linear):
        def generate(self, seeds, labels):
            clips = Clips("demo", (8, 12), frames=4)
            return torch.stack([clips[9 * seed].input for seed in seeds]) / 127.5 - 1

    KINDS["camera"] = Kind(dict, lambda config: Camera(1, 1))
"""


def demo(videos, frames, size=(16, 16)):
    """The first window of each of these videos."""
    clips = ClipTensors("demo", size, frames=frames)
    return torch.stack([clips[n * (len(clips) // 256)] for n in videos])


def against(scorer, clips):
    return scorer.samples(len(clips), scorer.work.images(clips, "samples"))


@pytest.mark.parametrize("length", [5, 16])
def test_shuffled_or_frozen_frames_score_at_least_twice_as_far_with_no_network(length):
    scorer, held_out = Scorer(data=demo(range(128), length), generative=True), demo(range(128, 256), length)
    plain = against(scorer, held_out)
    shuffled = against(scorer, torch.stack([clip[:, torch.randperm(length)] for clip in held_out]))
    frozen = against(scorer, held_out[:, :, :1].expand_as(held_out))
    assert plain.keys() == {"fd_pixels", "fd_pixels_se", "fvd_pixels", "fvd_pixels_se"}
    assert shuffled["fd_pixels"] == pytest.approx(plain["fd_pixels"])
    assert min(shuffled["fvd_pixels"], frozen["fvd_pixels"]) > 2 * plain["fvd_pixels"]
    assert against(scorer, held_out // 2 + 128)["fvd_pixels"] > 2 * plain["fvd_pixels"]  # it sees content too


@pytest.mark.parametrize("length", [6, 17])  # the longer ones end where they began
def test_falling_and_rising_squares_differ(length):
    def falling():
        clips = torch.zeros(128, 3, length, 16, 16, dtype=torch.uint8)
        for clip, (top, left) in zip(clips, torch.randint(12, (128, 2)).tolist()):
            for t in range(length):
                clip[:, t, (top + t + torch.arange(4)) % 16, left : left + 4] = 255
        return clips

    scorer = Scorer(falling(), generative=True)
    same, rising = against(scorer, others := falling()), against(scorer, others.flip(2))
    assert rising["fd_pixels"] == pytest.approx(same["fd_pixels"]) and rising["fvd_pixels"] > 4 * same["fvd_pixels"]


def test_the_cache_tells_frames_from_clips_and_one_length_from_another(capsys):
    long = demo(range(12), 4)
    short, images = torch.cat(long.split(2, 2)), long.transpose(1, 2).flatten(0, 1)

    def scores():
        return [against(Scorer(data=x, generative=True), x // 2) for x in (images, short, long)]

    fresh = scores()
    assert "come from" not in capsys.readouterr().out
    assert scores() == fresh and capsys.readouterr().out.count("come from") == 3
    assert [x["fd_pixels"] for x in fresh] == pytest.approx([fresh[0]["fd_pixels"]] * 3)
    assert "fvd_pixels" not in fresh[0] and fresh[1]["fvd_pixels"] != fresh[2]["fvd_pixels"]
    stills = images[:, :, None]
    assert against(Scorer(data=stills, generative=True), stills // 2) == pytest.approx(fresh[0])


def test_a_generator_of_clips_scores_as_the_folder_of_its_samples_on_any_ranks(jobs):
    for n, clip in enumerate(demo(range(100, 106), 16) / 127.5 - 1):
        save_video(clip.transpose(0, 1), jobs.cwd / f"real/{n}.{'mp4' if n % 2 else 'gif'}")
    header = {"format": 1, "kind": "camera", "step": 1, "flags": {}, "architecture": {}}
    torch.save(header | {"state": {"model": torch.nn.Linear(1, 1).state_dict()}}, "camera.pt")
    model = ["--kinds", jobs.script(CAMERA, "camera.py"), "--ckpt camera.pt --n_sample 7"]
    direct, settings, text = score_as_job(jobs, model, "real", "--features small --batch 2", ranks=3)
    assert direct.keys() == {"fd_small", "fd_small_se", "fvd_small", "fvd_small_se"}
    assert "7 generated clips are too few" in text
    assert (settings["n_real_clips"], settings["n_sample_clips"], settings["n_sample"]) == (24, 7, 28)

    jobs.run("sample.py", model, "out").ok()
    shutil.rmtree(jobs.cwd / ".cache")
    folder, settings, _ = score("real out --frames 4 --features small")
    assert folder == pytest.approx(direct, rel=1e-4) and settings["size"] == [8, 12]
    _, settings, text = score("real out --frames 4 --frame_stride 2 --features none")
    assert "only to the real data" in text and (settings["n_real_clips"], settings["n_sample_clips"]) == (12, 7)
    same, settings, _ = score("real real --frames 4 --frame_stride 2 --features none")
    assert same["fvd_pixels"] < 1e-3 and settings["size"] == [16, 16]


def test_reconstructions_with_no_network_score_alike_on_ranks_that_have_no_clip(jobs):
    for n, clip in enumerate(demo(range(3), 4) / 127.5 - 1):
        for t, shuffled in enumerate([0, 2, 1, 3]):
            media.save_image(clip[:, t], f"real/{n}/{t}.png")
            media.save_image(clip[:, shuffled], f"rec/{n}/{t}.png")
    scores, _, _ = on_one_and_three_ranks(jobs, "real", "rec", "--paired --frames 4 --features none", batch=2)
    assert scores.keys() == {"psnr", "ssim", "rfvd_pixels"} and scores["rfvd_pixels"] > 1


def test_decoded_codes_are_scored_as_clips():
    clips = demo(range(6), 3) / 127.5 - 1
    scorer = Scorer(data=torch.arange(6), generative=True)
    scores = scorer.prior(lambda codes, _: torch.cat([clips[codes], clips[codes][:, :, [1, 0, 2]]]), "val_")
    assert scores["val_fd_pixels"] < 1e-3 < scores["val_fvd_pixels"]


@pytest.fixture(scope="module")
def i3d_file(tmp_path_factory):
    """Weights in the published layout that follow from their keys, so that any port can be given the same."""
    network, state = I3D(), {}
    for ours, key in network.published_keys().items():
        x = network.state_dict()[ours]
        wave = (torch.arange(x.numel(), dtype=torch.float64).square() + int.from_bytes(key.encode(), "big") % 997).sin()
        scale = 2 * x[0].numel() ** -0.5 if x.dim() == 5 else 0.2
        state[key] = (scale * wave + key.endswith(("bn.weight", "running_var"))).view_as(x).float()
    torch.save(state, path := tmp_path_factory.mktemp("weights") / "i3d_pretrained_400.pt")
    return path


def test_i3d_gives_the_logits_of_the_public_port(i3d_file):
    """These numbers are from SEED-Voken's network and preprocessing, with the same weights and clip."""
    clip = (torch.arange(3 * 17 * 20 * 30).view(1, 3, 17, 20, 30) ** 2 // 700 % 256) / 127.5 - 1
    logits, _ = networks.load_features(str(i3d_file), CPU)(clip)
    assert logits.shape == (1, 400) and logits[0, ::100].tolist() == pytest.approx(
        [-0.6681081, 1.679535, -7.243567, 2.478262], rel=1e-4
    )


def test_i3d_earns_the_published_names_and_refuses_what_it_cannot_see(i3d_file):
    clips, features = demo(range(2), 9)[:, :1], f"i3d={i3d_file}"
    scorer = Scorer(data=clips, features=features)
    tally = scorer.reconstructions()
    tally.add(clips.flip(2) / 127.5 - 1, clips / 127.5 - 1)
    scores = tally.finish()
    assert scores.keys() == {"psnr", "ssim", "rfvd"} and scores["rfvd"] > 0
    for data, words in (
        (Clips("demo", (8, 8), frames=8), "these have 8"),
        (Pictures("demo", (8, 8)), "these are images"),
    ):
        with pytest.raises(UserError, match=f"9 frames or more, and {words}"):
            Scorer(data=data, features=features)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("i3d", "i3d=FILE"),
        ("i3d@112=other.pt", "Drop @112"),
        ("i3d=gone.pt", "gone.pt: No such file"),
        ("i3d=code.pt", "could run code"),
        ("i3d=other.pt", "cannot load other.pt .* i3d_pretrained_400.pt"),
        ("i3d_torchscript.pt", "not TorchScript, .* i3d_pretrained_400.pt"),
    ],
)
def test_a_file_that_is_not_the_i3d_is_explained(capsys, text, words):
    torch.save({"weight": Payload()}, "code.pt")
    torch.save({"logits.conv3d.bias": torch.zeros(157)}, "other.pt")
    torch.jit.trace(torch.nn.ReLU(), torch.zeros(1)).save("i3d_torchscript.pt")
    with pytest.raises(UserError, match=words):
        networks.load_features(text, CPU)
    assert "it ran" not in capsys.readouterr().out
