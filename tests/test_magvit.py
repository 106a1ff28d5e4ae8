"""The video tokenizer's networks."""

from argparse import Namespace
from contextlib import contextmanager

import pytest
import torch
from support.stylegan2 import Operations
from torch._subclasses.fake_tensor import FakeTensorMode

import train_magvit
from model.adversarial import AdaptiveWeight, LeCam, r1_penalty
from model.magvit import MagViT, MagViTConfig
from model.magvit_gan import ClipDiscriminator
from model.ops.causal import TimeAttention

TINY = {"size": (16, 16), "channel": 8, "channel_mult": (1, 2), "n_res_block": 1, "space_compression": 4}
ATTENTION = {"space_attention": True, "time_attention": 2}


def tiny(**changes):
    """With noise on every weight: many start at zero, where they could hide a leak."""
    torch.manual_seed(0)
    model = MagViT(MagViTConfig(**TINY | changes)).eval()
    for parameter in model.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    return model


@contextmanager
def faked(config, device):
    with torch.device("meta"):
        networks = torch.nn.ModuleList([MagViT(config), ClipDiscriminator(config)])
    with FakeTensorMode():
        for module in networks.modules():
            for name, old in module._parameters.items():
                if old is not None:
                    module._parameters[name] = torch.empty(old.shape, device=device, requires_grad=device == "cpu")
            module._buffers.update(
                {name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in module._buffers.items()}
            )
        yield networks


def forward(model, clip):
    out, levels = model(clip)
    return out, levels["code"]


def total(parts, shape):
    return torch.stack(parts).sum(0)


@torch.no_grad()
def test_no_frame_changes_earlier_tokens_and_no_token_earlier_frames():
    model = tiny(**ATTENTION)
    clip = torch.randn(1, 3, 17, 8, 8)
    out, quantized = forward(model, clip)
    for k in range(17):
        changed = clip.clone()
        changed[:, :, k] = 3 * torch.randn(3, 8, 8)
        other_out, other = forward(model, changed)
        first = (k + 3) // 4  # the token frame that covers frame k
        before, after = (x.inputs.view(5, -1) for x in (quantized, other))
        assert torch.equal(before[:first], after[:first]) and not torch.equal(before[first], after[first])
        assert torch.equal(quantized.codes[:, :first], other.codes[:, :first])
        untouched = max(0, 4 * first - 3)
        assert torch.equal(out[:, :, :untouched], other_out[:, :, :untouched])


@pytest.mark.parametrize(
    "changes",
    [
        ATTENTION,
        {"quantizer": "fsq", "space_compression": 2, "time_compression": 8},
        {"quantizer": "vq", "space_compression": 8, "time_compression": 2, "channels": 1},
        {"bits": 6, "space_compression": 1, "time_compression": 1, "channels": 4},
    ],
)
@torch.no_grad()
def test_coding_in_chunks_equals_the_forward_pass_on_the_whole_clip(changes):
    model = tiny(**changes)
    config = model.config
    clip = torch.randn(2, config.channels, 17, 8, 16)
    out, quantized = forward(model, clip)
    tokens = model.encode(clip)
    cell = config.space_compression
    assert tokens.shape == (2, 1 + 16 // config.time_compression, 8 // cell, 16 // cell)
    assert torch.equal(tokens, quantized.codes)
    assert torch.allclose(model.decode(tokens), out, atol=1e-4)
    assert torch.equal(forward(model, clip[:, :, :1])[1].codes, tokens[:, :1])  # an image is a clip's first frame


@pytest.mark.parametrize("frames", [1, 2, 4, 5, 7])
def test_a_clip_of_any_length_comes_back_whole(frames):
    model = tiny()
    clip = torch.randn(1, 3, frames, 8, 8)
    assert model.decode(model.encode(clip), frames).shape == clip.shape


def test_a_stream_holds_no_more_for_a_longer_clip():
    model, held = tiny(**ATTENTION), []
    for half in (model.encoder, model.decoder):
        half.register_forward_hook(lambda _, x, y: held.append(sum(t.untyped_storage().size() for t in x[1].values())))
    frames = (torch.randn(1, 3, 8, 8) for _ in range(41))
    assert sum(1 for _ in model.decode_stream(model.encode_stream(frames))) == 41
    assert held[-2:] == held[6:8]


def test_time_attention_sees_only_its_window():
    torch.manual_seed(0)
    layer, x = TimeAttention(8, window=3), torch.randn(1, 8, 7, 2, 2, requires_grad=True)
    torch.nn.init.normal_(layer.out.weight)
    layer(x, None)[:, :, 4].sum().backward()
    assert x.grad.abs().sum((0, 1, 3, 4)).nonzero().flatten().tolist() == [2, 3, 4]


def test_a_network_trained_on_images_shows_a_still_clip_as_it_shows_the_image():
    torch.manual_seed(0)
    model, image = MagViT(MagViTConfig(**TINY)), torch.randn(2, 3, 1, 8, 8)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(3):
        (model(image)[0] - image).square().mean().backward()
        optimizer.step()
    assert torch.allclose(model(image.expand(-1, -1, 9, -1, -1))[0], model(image)[0], atol=1e-3)


def test_activation_checkpointing_keeps_less_and_gives_the_same_gradients():
    def run(recompute):
        model, kept = MagViT(MagViTConfig(**TINY | ATTENTION), recompute), []
        model.load_state_dict(tiny(**ATTENTION).state_dict())
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            out, _ = model(torch.randn(2, 3, 9, 32, 32))
        out.square().mean().backward()
        return sum(kept), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    (plain_size, plain), (size, gradient) = run(False), run(True)
    assert size < 0.6 * plain_size and torch.equal(plain, gradient)


def test_shapes_that_cannot_work_are_refused_with_ones_that_can():
    with pytest.raises(ValueError, match=r"size 50 .* Try 48 or 56"):
        MagViTConfig(size=(50, 50))
    with pytest.raises(ValueError, match="time_compression must be"):
        MagViTConfig(time_compression=3)
    with pytest.raises(ValueError, match="Try 13 or 17"):
        tiny()(torch.zeros(1, 3, 16, 8, 8))
    with pytest.raises(ValueError, match=r"\[N, 3, T, H, W\]"):
        tiny().encode(torch.zeros(1, 3, 8, 8))


def test_the_adaptive_weight_gives_its_share_and_stops_at_its_limit():
    for strength, expected in ((2.0, 0.05), (1e-6, 0.5)):
        adaptive, out = AdaptiveWeight(torch.device("cpu"), share=0.1, limit=0.5), torch.zeros(4, requires_grad=True)
        for weight in (0, expected):
            plain, judged = adaptive.split(out)
            (gradient,) = torch.autograd.grad(plain.sum() + strength * judged.sum(), out)
            assert gradient.tolist() == pytest.approx([1 + weight * strength] * 4)
            adaptive.update(total)
        assert adaptive.value.item() == pytest.approx(expected)


def test_the_adaptive_weight_does_not_depend_on_the_micro_batch():
    def weight(micro_batch):
        adaptive = AdaptiveWeight(torch.device("cpu"), share=0.1, limit=10)
        for slopes in torch.tensor([1.0, 2, 5, 30]).split(micro_batch):
            plain, judged = adaptive.split(torch.zeros(micro_batch, requires_grad=True))
            (plain * slopes + judged).sum().backward()
        adaptive.update(total)
        return adaptive.value.item()

    assert [weight(1), weight(2), weight(4)] == pytest.approx([0.1 * 930**0.5 / 2] * 3)


def test_lecam_reads_its_anchors_as_they_stood_and_forgets_a_skipped_step():
    lecam, real, fake = LeCam(torch.device("cpu")), torch.tensor([3.0]), torch.tensor([-1.0])
    assert lecam(real, fake) == lecam(real, fake) == 10
    lecam.update(total)
    lecam(real * torch.nan, fake)
    lecam.update(total, keep=False)
    assert lecam(real, fake).item() == pytest.approx(3.01**2 + 1.03**2)


def test_the_papers_preset_passes_a_step_on_fake_tensors():
    parser = train_magvit.make_parser()
    args = Namespace(**vars(parser.parse_args([])) | train_magvit.PRESETS["paper"])
    config = MagViTConfig(**{x.dest: getattr(args, x.dest) for x in parser.architecture._group_actions})
    assert config == MagViTConfig()
    with faked(config, "cpu") as (model, discriminator):
        clip = torch.empty(1, 3, args.frames, *args.size)
        out, quantized = forward(model, clip)
        loss = (out - clip).square().mean() + quantized.loss + quantized.usage.square().sum()
        real = clip.detach().requires_grad_()
        (loss + discriminator(out)[0].mean() + r1_penalty(discriminator(real)[0], real)).backward()
        parameters = [*model.parameters(), *discriminator.parameters()]
        torch.optim.SGD(parameters, foreach=True).step()
    assert quantized.codes.shape == (1, 5, 16, 16) and model.quantizer.n_embed == 2**18 and out.shape == clip.shape
    assert all(parameter.grad is not None for parameter in parameters)


def test_r1_uses_no_kernel_as_large_as_the_clip():
    discriminator, clip = ClipDiscriminator(MagViTConfig(**TINY)), torch.randn(1, 3, 5, 16, 16, requires_grad=True)
    with Operations() as seen:
        r1_penalty(discriminator(clip)[0], clip).backward()
    assert max(max(args[1].shape[2:]) for name, args in seen.calls if name == "convolution") <= 4
