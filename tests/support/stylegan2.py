"""StyleGAN2 networks in upstream's formats."""

import pickle
from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from model.stylegan2 import Generator
from model.stylegan2_config import GANConfig


def upstream_logits(d, images, labels=None):
    """Upstream's minibatch-stddev groups take every nth sample, and ours are consecutive."""
    order = torch.arange(len(images)).view(min(d.mbstd, len(images)), -1).T.flatten()
    return d(images[order], None if labels is None else labels[order])[order.argsort()]


TINY = GANConfig(size=(8, 8), latent=4, w_dim=4, n_mlp=2, channel_max=5)


def generator(**changes):
    g = Generator(replace(TINY, **changes))
    for tensor in g.state_dict().values():
        tensor += 0.3 * torch.randn_like(tensor)
    return g


def image(g):
    return g(torch.linspace(-1, 2, g.config.latent)[None], torch.tensor([1]), truncation=0.7, noise="stored")


def restored(gan):
    g = Generator(gan.config)
    g.load_state_dict(gan.g_ema)
    return g


class Network:
    """Pickles as a network of the TensorFlow era does."""

    def __init__(self, shapes, components=(), **options):
        rng = np.random.RandomState(len(shapes))
        self.version, self.static_kwargs, self.components = 4, options, dict(components)
        self.build_module_src = "raise SystemExit"
        # TensorFlow hands over a variable with no axes as a NumPy scalar.
        self.variables = [(name, np.float32(rng.randn(*shape))) for name, shape in shapes.items()]


def layer(name, *shape):
    return {f"{name}/weight": shape, f"{name}/bias": shape[-1:]}


def tensorflow_networks():
    """A conditional pair for 8 pixels, with 5 and 3 feature maps, z of 6, w of 4, and 2 classes."""
    synthesis = {
        "4x4/Const/const": (1, 5, 4, 4),
        "noise0": (1, 1, 4, 4),
        "noise1": (1, 1, 8, 8),
        "noise2": (1, 1, 8, 8),
    }
    convs = {"4x4/Conv": (3, 3, 5, 5), "8x8/Conv0_up": (3, 3, 5, 3), "8x8/Conv1": (3, 3, 3, 3)}
    for name, shape in (convs | {"4x4/ToRGB": (1, 1, 5, 3), "8x8/ToRGB": (1, 1, 3, 3)}).items():
        synthesis |= layer(name, *shape) | {f"{name}/mod_weight": (4, shape[2]), f"{name}/mod_bias": shape[2:3]}
    synthesis |= {f"{name}/noise_strength": () for name in convs}
    mapping = layer("LabelEmbed", 2, 4) | layer("Dense0", 10, 4) | layer("Dense1", 4, 4)
    parts = {"synthesis": Network(synthesis), "mapping": Network(mapping)}

    d = layer("8x8/FromRGB", 1, 1, 3, 3) | layer("8x8/Conv0", 3, 3, 3, 3) | layer("8x8/Conv1_down", 3, 3, 3, 5)
    d |= {"8x8/Skip/weight": (1, 1, 3, 5)} | layer("4x4/Conv", 3, 3, 6, 5) | layer("4x4/Dense0", 80, 5)
    d |= layer("Output", 5, 5) | layer("LabelEmbed", 2, 5) | layer("Mapping0", 5, 5)

    both = {"resolution": 8, "label_size": 2, "fmap_base": 12, "fmap_max": 5, "conv_clamp": 4}
    options = {"latent_size": 6, "dlatent_size": 4, "mapping_layers": 2, "mapping_lrmul": 1}
    g = Network({"lod": (), "dlatent_avg": (4,)}, parts, **options, **both)
    return g, Network(d, mapping_layers=1, mbstd_group_size=2, **both), g


def tensorflow_pickle(content):
    return pickle.dumps(content, 3).replace(f"c{__name__}\nNetwork".encode(), b"cdnnlib.tflib.network\nNetwork")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket.__name__, args))
        return function(*args, **(kwargs or {}))
