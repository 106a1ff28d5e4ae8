"""projector.py, and what sample.py does with latents."""

import json
import re
import shutil

import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image
from support.projector import PIXELS, generator, save_gan

import media
from cli.models import open_model
from metrics.features import Distance
from sampling.latents import directions
from sampling.projection import Search, mean_and_std, noise_penalty, project


def read_images(folder):
    return np.stack([np.asarray(Image.open(path)).astype(int) for path in sorted(folder.glob("*.png"))])


def lowest_psnr(result):
    return float(re.search(r"the lowest ([\d.]+)\.", result.ok().text)[1])


@pytest.mark.parametrize("w_plus", [[], ["--w_plus"]])
def test_its_own_images_are_recovered_and_come_back_from_the_saved_latents_and_noise(jobs, run, w_plus):
    save_gan(jobs)
    flags = ["--ckpt gan.pt in/a.png in/b.png --step 120 --progress gif", PIXELS, w_plus]
    assert lowest_psnr(run("projector", flags)) > 30
    assert Image.open(jobs.cwd / "projected/000001_b.gif").size == (32, 16)
    assert torch.load(jobs.cwd / "projected/000000_a.pt")["a.png"]["latent"].shape == ((6, 8) if w_plus else (8,))

    found = read_images(jobs.cwd / "projected")
    run("sample", "--ckpt gan.pt --latents projected again").ok()
    assert np.abs(read_images(jobs.cwd / "again") - found).max() <= 1
    run("sample", "--ckpt gan.pt --latents projected --interpolate 3 walk").ok()
    walk = read_images(jobs.cwd / "walk")
    assert len(walk) == 6 and np.abs(walk[::3] - found).max() <= 1 < np.abs(walk[1] - found[0]).max()


def test_ranks_and_company_change_no_result_and_a_second_run_does_only_what_is_missing(jobs, run):
    save_gan(jobs, size=(16, 32), channels=4)
    flags = ["--ckpt gan.pt in --step 6", PIXELS]
    run("projector", flags, "--out one").ok()
    jobs.run("projector.py", flags, "--out three", ranks=3).ok()
    one, three = (torch.load(jobs.cwd / out / "000001_b.pt")["b.png"] for out in ("one", "three"))
    torch.testing.assert_close(one["latent"], three["latent"], rtol=0, atol=1e-3)
    torch.testing.assert_close(one["noise"], three["noise"], rtol=0, atol=1e-3)

    (jobs.cwd / "three/000001_b.pt").unlink()
    assert "1 of them earlier" in run("projector", flags, "--out three --batch 1").ok().text
    assert torch.equal(torch.load(jobs.cwd / "three/000001_b.pt")["b.png"]["latent"], three["latent"])
    assert "earlier" not in run("projector", flags, "--out three --batch 1 --lr 0.05").ok().text


def test_a_conditional_gan_takes_labels_from_a_flag_or_folders_and_explains_a_missing_one(jobs, run):
    save_gan(jobs, ("blue", "red"))
    flags = ["--ckpt gan.pt --step 120", PIXELS]
    assert lowest_psnr(run("projector", flags, "in")) > 30
    assert torch.load(jobs.cwd / "projected/000001_b.pt")["red/b.png"]["label"] == 1
    run("projector", flags, "in/red/b.png", "--label red --step 1 --out red").ok()
    assert torch.load(jobs.cwd / "red/000000_b.pt")["b.png"]["label"] == 1
    run("projector", flags, "in/red/b.png", "--out other").refused("conditional", "--label", "blue, red")
    run("projector", flags, "in", "--label 9").refused("--label 9")


def test_a_grey_gan_projects_with_no_network_at_hand(jobs, run):
    save_gan(jobs, channels=1)
    jobs.run("projector.py", "--ckpt gan.pt in", env={"HF_HOME": ".hub"}).refused("--perceptual lpips=", "none")
    assert lowest_psnr(jobs.run("projector.py", "--ckpt gan.pt in --step 120 --perceptual none")) > 30
    assert Image.open(jobs.cwd / "projected/000000_a.png").mode == "L"


@pytest.mark.parametrize("channels", [1, 3])
def test_a_perceptual_distance_leads_the_search_too(channels):
    g = generator(channels=channels)
    distance = Distance("small", lambda x, conv=torch.nn.Conv2d(3, 16, 3): [conv(x)])  # noqa: B008
    target, search = g(torch.randn(1, 8)), Search(60, 0.1, 0.05, 0.25, 0.05, 0.75, 1e5, 0, False)
    first, *_, last = (
        float(distance(g.synthesis(*found), target).detach())
        for found in project(g, target, [mean_and_std(g, None)], [torch.Generator()], distance, search)
    )
    assert last < first / 3


def test_the_noise_penalty_tells_an_image_from_noise():
    torch.manual_seed(0)
    maps = torch.stack([torch.randn(32, 32), torch.linspace(-1.7, 1.7, 32).expand(32, 32)])[:, None]
    white, smooth = noise_penalty([maps])
    assert white < 0.02 and smooth > 1


def test_directions_are_the_singular_vectors_of_the_style_layers():
    g = generator()
    first, second = g.synthesis.blocks[:2]
    *_, expected = scipy.linalg.svd(torch.cat([first.conv.style.weight, second.up.style.weight]).double())
    np.testing.assert_allclose(np.abs(directions(g, [0, 1]).numpy() @ expected.T), np.eye(8), atol=1e-5)


def test_sample_moves_seeds_and_upstreams_latents_along_a_direction(jobs, run):
    g = save_gan(jobs)
    w = g.mapping(torch.from_numpy(np.random.RandomState(7).randn(1, 8)))[:, None].repeat(1, 6, 1)
    np.savez(jobs.cwd / "nvlabs.npz", w=w.numpy())
    torch.save({"x/y.png": {"latent": w[0, 0], "noise": g.synthesis.stored_noise()}}, jobs.cwd / "rosinality.pt")
    flags = "--ckpt gan.pt --direction 1 --degree 2 --direction_layers 1-2"
    run("sample", flags, "--seeds 7 seeded").ok()
    jobs.run("sample.py", flags, "--latents nvlabs.npz,rosinality.pt saved", ranks=2).ok()

    w = w.repeat(5, 1, 1)
    w[:, 1:3] += torch.arange(-2, 3)[:, None, None] * directions(g, [1, 2])[1]
    expected = media.to_uint8(g.synthesis(w, "stored")).permute(0, 2, 3, 1).numpy()
    assert np.abs(read_images(jobs.cwd / "seeded") - expected).max() <= 1
    assert np.abs(read_images(jobs.cwd / "saved") - np.concatenate([expected, expected])).max() <= 1


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("projector", "in --size 32", ["--size", "16"]),
        ("projector", "gone.png", ["gone.png"]),
        ("projector", "in --label 0", ["without labels"]),
        ("projector", "in --step 99999999999", ["--step"]),
        ("sample", "--latents gan.pt out.png", ["holds no latents"]),
        ("sample", "--latents wide.npz out.png", ["another shape"]),
        ("sample", "--latents in out.png", ["no .pt"]),
        ("sample", "--latents fits.npz --seeds 1 out.png", ["--seeds", "--latents"]),
        ("sample", "--direction 8 out.png", ["0 to 7"]),
        ("sample", "--degree 1 out.png", ["--direction 0"]),
    ],
)
def test_mistakes_get_one_message(jobs, run, script, flags, words):
    save_gan(jobs)
    np.savez(jobs.cwd / "fits.npz", w=np.zeros((1, 6, 8), np.float32))
    np.savez(jobs.cwd / "wide.npz", w=np.zeros((1, 6, 9), np.float32))
    assert run(script, f"--ckpt gan.pt {flags}").refused(*words)


def test_an_idle_rank_waits_for_a_search_that_takes_longer_than_the_timeout(jobs):
    save_gan(jobs)
    search = "        if args.progress and step %"
    script = jobs.edited("projector.py", (search, f"        __import__('time').sleep(0.5)\n{search}"))
    assert "Projected 1" in jobs.run(script, "--ckpt gan.pt in/a.png --step 8 --timeout 2", PIXELS, ranks=2).ok().text


def test_a_projection_of_another_image_or_by_another_gan_is_not_replaced(jobs, run):
    save_gan(jobs)
    flags, result = ["--ckpt gan.pt --step 1", PIXELS], jobs.cwd / "projected/000000_a.pt"
    run("projector", flags, "in/a.png").ok()
    before = result.read_bytes()
    shutil.copy(jobs.cwd / "in/b.png", jobs.cwd / "a.png")
    shutil.copy(jobs.cwd / "in/a.png", jobs.cwd / "first.png")
    run("projector", flags, "a.png").refused("000000_a.pt", "--out")
    save_gan(jobs, channel_max=4)
    shutil.copy(jobs.cwd / "first.png", jobs.cwd / "a.png")
    run("projector", flags, "a.png").refused("000000_a.pt", "--out")
    assert result.read_bytes() == before


def test_one_class_folder_is_enough(jobs, run):
    save_gan(jobs, ("blue", "red"))
    shutil.rmtree(jobs.cwd / "in/blue")
    run("projector", "--ckpt gan.pt --step 1 in in/red", PIXELS).ok()
    files = (jobs.cwd / "projected").glob("*.pt")
    assert [entry["label"] for file in files for entry in torch.load(file).values()] == [1, 1]


def test_upstreams_gan_gets_the_filter_that_scores_it_and_no_word_about_its_size(jobs, capsys):
    save_gan(jobs)
    torch.save(torch.load(jobs.cwd / "gan.pt") | {"upstream": True}, jobs.cwd / "gan.pt")
    assert open_model(jobs.cwd / "gan.pt", "cpu").pixels.resample == "lanczos"
    assert "size" not in capsys.readouterr().out.replace(str(jobs.cwd), "")


def note_data(jobs, **record):
    file = torch.load(jobs.cwd / "gan.pt")
    torch.save(file | {"data": file["data"] | record}, jobs.cwd / "gan.pt")


def test_vector_labels_come_from_the_flag_or_the_data(jobs, run):
    save_gan(jobs, ("0", "1"))
    note_data(jobs, vectors=[[1.0, 2.0]])
    flags = ["--ckpt gan.pt --step 1 in", PIXELS]
    run("projector", flags).refused("vector of 2", "--label")
    (jobs.cwd / "in/dataset.json").write_text(json.dumps({"labels": [["0/a.png", [1, 2]], ["1/b.png", [3, -4]]]}))
    for extra, wanted in (([], (3, -4)), ("--label 4,20", (4, 20))):
        run("projector", flags, extra).ok()
        assert torch.load(jobs.cwd / "projected/000001_b.pt")["1/b.png"]["label"] == wanted


def test_a_class_that_had_no_data_is_refused(jobs, run):
    save_gan(jobs, ("blue", "red"))
    note_data(jobs, used=[0])
    assert run("projector", "--ckpt gan.pt in").refused("red/b.png", "no data")


def test_saved_latents_mix_as_their_seeds_do(jobs, run):
    g = save_gan(jobs)
    np.savez(jobs.cwd / "rows.npz", w=g.seeded_w([1, 2]).numpy())
    np.savez(jobs.cwd / "columns.npz", w=g.seeded_w([3]).numpy())
    ways = ["--seeds 1,2 --mix 3", "--seeds 1,2 --mix columns.npz", "--latents rows.npz --mix 3 --truncation 1"]
    for n, way in enumerate(ways):
        run("sample", "--ckpt gan.pt", way, f"grids/{n}.png").ok()
    assert np.ptp(read_images(jobs.cwd / "grids"), axis=0).max() <= 1
