"""Text to image and text to video, with a tiny random T5 as the text encoder."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.jobs import ROOT, assert_same_bits
from support.transformer import MAGVIT, TINY, train

from clips import Clips
from dataset import Pictures
from model.text import TextEncoder
from model.transformer import Transformer
from model.transformer_config import TransformerConfig
from sources.demo import Demo, DemoCodes

transformers = pytest.importorskip("transformers")
VQVAE = ROOT / "tests/formats/vqvae/checkpoint/000002.pt"
WORDS = "<pad> <unk> a red blue circle square moving left right 猫".split()


def write_encoder(folder, seed=0):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>").save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.T5Config(vocab_size=len(WORDS), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


def metadata(folder):
    return [json.loads(line) for line in (folder / "metadata.jsonl").read_text("utf-8").splitlines()]


def write_captions(folder, captions):
    rows = [{"file_name": f"{n}.png", "text": text} for n, text in enumerate(captions)]
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(("objective", "style"), [("ar", "llamagen"), ("masked", "lockstep")])
def test_codes_follow_the_words_and_guidance_0_ignores_them(encoder, objective, style):
    shape = {"grids": ((2, 2),), "n_embed": 4, "width": 32, "depth": 1, "heads": 2}
    torch.manual_seed(0)
    model = Transformer(
        TransformerConfig(objective=objective, style=style, text_encoder=encoder, text_width=16, **shape)
    )
    prompts, codes = ["red circle blue square", "red circle blue left", "a"], torch.arange(3)[:, None].expand(3, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        hidden = torch.ones(3, 4).bool() if objective == "masked" else None
        model(codes, model.condition(prompts), hidden).mean().backward()
        optimizer.step(), optimizer.zero_grad()

    def generate(seeds, texts, **options):
        return model.sequence(model.generate(seeds, texts, **options))

    assert generate([0, 1, 2], prompts, top_k=1)[:, 0].tolist() == [0, 1, 2]
    unguided = {"guidance": 0} | ({"guidance_power": 0} if objective == "masked" else {})
    assert torch.equal(generate(range(8), "a", **unguided), generate(range(8), prompts[0], **unguided))
    alone, padded = (model.features(codes[-len(x) :], model.condition(x))[-1] for x in (prompts[2:], prompts))
    torch.testing.assert_close(alone, padded, atol=1e-4, rtol=0)
    both = model.condition(prompts[:2])  # the same mean of the words, so only attention tells the two apart
    assert not torch.allclose(*model.features(codes[[0, 0]], both._replace(vector=both.vector[[0, 0]])), atol=1e-3)
    for prompt in (None, " "):
        with pytest.raises(ValueError, match="prompt"):
            model.generate([0], prompt)


def test_the_cache_keeps_to_its_budget_and_changes_no_bit(encoder):
    text, texts = TextEncoder(encoder, 8), [f"{a} {b}" for a in WORDS for b in WORDS]
    text.cache_bytes = 10_000
    first, again = (text(x, torch.device("cpu"))[0] for x in (texts, texts[::-1]))
    assert torch.equal(first, again.flip(0)) and len(text._cache) == 2


def test_from_captioned_images_to_prompts_inpainting_and_scores(jobs, run, write_images, encoder):
    data, captions = (
        write_images(names=[f"{n}.png" for n in range(4)]),
        ["a red 猫", "a blue\ncircle", "a " * 9, "zebra"],
    )
    for name, texts in (("gap", [*captions[:3], " "]), ("other", captions[::-1]), ("codes", captions)):
        write_captions(data, texts)
        run("extract_code", "--ckpt", VQVAE, "--mirror --name", name, data).ok()
    flags = ["--objective masked --deterministic --dropout 0.2 --no-decay_lr --text_length 6 --text_encoder", encoder]
    text = jobs.run("train_transformer.py", "codes", TINY, flags, "--out run --iter 2").ok().text
    assert "1 of 4 captions in codes are cut at 6" in text and "1 of 4 captions in codes have characters" in text
    last = train(jobs, "run", "--iter 4", data="codes", ranks=2)
    assert_same_bits(last, train(jobs, "one", flags, "--iter 4", data="codes"))
    assert (jobs.cwd / "run/sample/prompts.txt").read_text("utf-8") == f"a red 猫\n{('a ' * 9).strip()}\n"
    assert b"circle" not in last.read_bytes() and "猫".encode() not in last.read_bytes()
    jobs.run("train_transformer.py", "other", "--out run --iter 5").refused("other data")
    jobs.run("train_transformer.py", "gap", TINY, flags).refused("3.png", "no caption")

    (jobs.cwd / "prompts.txt").write_bytes("\ufeffa red 猫\r\n\r\na blue square\r\n".encode())
    run("sample", "--ckpt", last, "--prompts prompts.txt --prompt=left --seeds 3,5 --guidance 2 out").ok()
    again = Pictures(jobs.cwd / "out", (8, 8))
    assert [again.caption(n) for n in range(len(again))] == ["left"] * 2 + ["a red 猫"] * 2 + ["a blue square"] * 2
    assert "猫" in (jobs.cwd / "out/metadata.jsonl").read_text("utf-8")
    run("sample", "--ckpt", last, "--prompt=left --seeds 5 --guidance 2 alone").ok()
    assert len({(jobs.cwd / x / "000000_seed000005.png").read_bytes() for x in ("out", "alone")}) == 1

    Image.fromarray(np.uint8(255 * np.tri(8))).save(jobs.cwd / "mask.png")
    run(
        "sample", "--ckpt", last, "--input", data, "--mask mask.png --prompt red --prompt blue --guidance 2 filled"
    ).ok()
    assert [row["text"] for row in metadata(jobs.cwd / "filled")] == ["red", "blue"] * 4
    scored = run("evaluate", "--ckpt", last, data, "--features none --n_sample 6 --guidance 2").ok().text
    scores = json.loads(scored.splitlines()[-1])
    assert min(scores["fd_pixels"], scores["top_bits_per_code"]) > 0

    (jobs.cwd / "latin.txt").write_bytes("café".encode("latin-1"))
    for flags, *words in [
        ([], "--prompt TEXT"),
        ("--prompt=", "empty"),
        ("--prompts gone.txt", "gone.txt"),
        ("--prompts latin.txt", "UTF-8"),
        ("--prompts prompts.txt --n_sample 1", "fewer than the 2 prompts"),
        ("--prompt a --label 0", "--label"),
        (["--prompt a --text_encoder", write_encoder(jobs.cwd / "another", 1)], "other weights"),
        (["--prompt a --text_encoder", data], "cannot be loaded"),
    ]:
        run("sample", "--ckpt", last, flags, "no.png").refused(*words)
    run("sample", "--ckpt", VQVAE, "--prompt a no.png").refused("takes no prompt")
    write_captions(data, [*captions[:3], ""])
    run("evaluate", "--ckpt", last, data, "--features none --n_sample 6").refused("3.png", "no caption")


def test_prompts_make_clips_and_predict_video(jobs, run, encoder):
    run("extract_code", "--ckpt", MAGVIT, "--frames 3 --hop 40 --name codes demo").ok()
    last = train(jobs, "run", "--iter 1 --text_encoder", encoder, data="codes")
    run("sample", "--ckpt", last, "--prompt left --prompt right --n_sample 2 --frames 5 clips").ok()
    clips = Clips(jobs.cwd / "clips", (8, 8), frames=5)
    assert [clips.caption(n) for n in range(len(clips))] == ["left", "right"]
    run("sample", "--ckpt", last, "--input clips --keep_frames 1 --prompt red --format gif longer").ok()
    assert [(row["text"], row["file_name"][-4:]) for row in metadata(jobs.cwd / "longer")] == [("red", ".gif")] * 2


def test_the_demos_codes_have_captions_too():
    codes = DemoCodes(False)
    codes.use_captions()
    assert codes[1].condition == Demo((8, 8)).caption(1)


def test_the_demos_captions_tell_its_colours_and_its_motion():
    demo, clips = Demo((16, 16)), Clips("demo", (32, 32), frames=5, hop=7)
    for index in range(60):
        if (colour := demo.caption(index).split()[1]) in ("red", "green", "blue"):
            pixels = np.asarray(demo.image(index, 3)).max((0, 1))
            assert ("red", "green", "blue")[pixels.argmax()] == colour
    steps = {"right": (0, 1), "left": (0, -1), "down": (1, 0), "up": (-1, 0)}
    for index in range(20):
        first, last = ((clips[index].input[:, n].amax(0) > 200).nonzero().float().mean(0) for n in (0, 4))
        assert (last - first) @ torch.tensor(steps[clips.caption(index).split()[-1]]).float() > 1
