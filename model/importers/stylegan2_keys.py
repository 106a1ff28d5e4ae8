"""Tables from our StyleGAN2's state-dict keys to those of each upstream.

A table covers the given number of levels and mapping layers. It lists optional tensors too: the
network's config decides which are needed.
"""

from collections.abc import Collection

from .weights import count

_MAX_LEVELS = 12  # 8192 pixels

Table = dict[str, str]


def rosinality_generator(n_level: int, n_mlp: int) -> Table:
    convs = {ours: f"convs.{n - 1}." if n else "conv1." for n, ours in enumerate(_convs(n_level))}
    to_rgbs = {_to_image(n): f"to_rgbs.{n - 1}." if n else "to_rgb1." for n in range(n_level)}
    return {
        "synthesis.const": "input.input",
        **_layers({f"mapping.layers.{n}": f"style.{n + 1}." for n in range(n_mlp)}),
        **_layers(convs, weight="conv.weight", bias="activate.bias", noise_gain="noise.weight"),
        **_layers(to_rgbs, weight="conv.weight"),
        **_styles(convs | to_rgbs, "conv.modulation."),
        **{f"{ours}.noise": f"noises.noise_{n}" for n, ours in enumerate(convs)},
    }


def rosinality_discriminator(n_level: int) -> Table:
    blocks = {f"blocks.{n}.": f"convs.{n_level - n}." for n in range(1, n_level)}
    convs = {f"from_image.{n_level - 1}": "convs.0.", "conv": "final_conv."}
    return {
        **_layers(convs | _inside(blocks, conv="conv1."), weight="0.weight", bias="1.bias"),
        **_layers(_inside(blocks, down="conv2."), weight="1.weight", bias="2.bias"),
        **_layers(_inside(blocks, skip="skip."), weight="1.weight"),
        **_layers({"dense": "final_linear.0.", "out": "final_linear.1."}),
    }


def nvlabs_generator(keys: Collection[str]) -> Table:
    n_level = count_levels(keys, r"synthesis\.b(\d+)\.")
    blocks = {f"synthesis.blocks.{n}.": f"synthesis.b{4 << n}." for n in range(n_level)}
    convs = _inside(blocks, up="conv0.", conv="conv1.")
    to_rgbs = _inside(blocks, to_image="torgb.")
    return {
        "w_avg": "mapping.w_avg",
        "synthesis.const": "synthesis.b4.const",
        **_mapping(count(keys, r"mapping\.fc(\d+)"), "mapping.embed.", "mapping.fc{}."),
        **_layers(convs, noise_gain="noise_strength", noise="noise_const"),
        **_layers(to_rgbs),
        **_styles(convs | to_rgbs, "affine."),
    }


def nvlabs_discriminator(keys: Collection[str]) -> Table:
    n_level = count_levels(keys, r"b(\d+)\.")
    blocks = {f"blocks.{n}.": f"b{4 << n}." for n in range(1, n_level)}
    return {
        **_layers({f"from_image.{n_level - 1}": f"b{2 << n_level}.fromrgb."}),
        **_layers(_inside(blocks, conv="conv0.", down="conv1.", skip="skip.")),
        **_layers({"conv": "b4.conv.", "dense": "b4.fc.", "out": "b4.out."}),
        **_mapping(count(keys, r"mapping\.fc(\d+)"), "mapping.embed.", "mapping.fc{}."),
    }


def tensorflow_generator(n_level: int, n_mlp: int) -> Table:
    blocks = {f"synthesis.blocks.{n}.": f"synthesis/{4 << n}x{4 << n}/" for n in range(n_level)}
    convs = _inside(blocks, up="Conv0_up/", conv="Conv1/")
    convs["synthesis.blocks.0.conv"] = "synthesis/4x4/Conv/"
    to_rgbs = _inside(blocks, to_image="ToRGB/")
    return {
        "w_avg": "dlatent_avg",
        "synthesis.const": "synthesis/4x4/Const/const",
        **_mapping(n_mlp, "mapping/LabelEmbed/", "mapping/Dense{}/"),
        **_layers(convs, noise_gain="noise_strength"),
        **_layers(to_rgbs),
        **_styles(convs | to_rgbs, "mod_"),
        **{f"{ours}.noise": f"synthesis/noise{n}" for n, ours in enumerate(_convs(n_level))},
    }


def tensorflow_discriminator(n_level: int, n_mlp: int) -> Table:
    blocks = {f"blocks.{n}.": f"{4 << n}x{4 << n}/" for n in range(1, n_level)}
    return {
        **_layers({f"from_image.{n_level - 1}": f"{2 << n_level}x{2 << n_level}/FromRGB/"}),
        **_layers(_inside(blocks, conv="Conv0/", down="Conv1_down/", skip="Skip/")),
        **_layers({"conv": "4x4/Conv/", "dense": "4x4/Dense0/", "out": "Output/"}),
        **_mapping(n_mlp, "LabelEmbed/", "Mapping{}/"),
    }


def count_levels(keys: Collection[str], pattern: str, uncounted: int = 0) -> int:
    return max(1, min(count(keys, pattern) + uncounted, _MAX_LEVELS))


def _convs(n_level: int) -> list[str]:
    """The generator's 3x3 convolutions, in running order. Level 0 has no `up`."""
    return [f"synthesis.blocks.{n}.{name}" for n in range(n_level) for name in ("up", "conv")][1:]


def _to_image(level: int) -> str:
    return f"synthesis.blocks.{level}.to_image"


def _inside(prefixes: Table, **names: str) -> Table:
    """Each of `names` appended to each of `prefixes`, on our side and on theirs."""
    return {ours + a: theirs + b for ours, theirs in prefixes.items() for a, b in names.items()}


def _layers(layers: Table, **names: str) -> Table:
    """The tensors of these layers: `weight`, `bias`, and any other that `names` lists."""
    prefixes = {f"{ours}.": theirs for ours, theirs in layers.items()}
    return _inside(prefixes, **{"weight": "weight", "bias": "bias"} | names)


def _styles(layers: Table, name: str) -> Table:
    return _layers({f"{ours}.style": theirs + name for ours, theirs in layers.items()})


def _mapping(depth: int, embed: str, layer: str) -> Table:
    layers = {f"mapping.layers.{n}": layer.format(n) for n in range(depth)}
    return _layers({"mapping.embed": embed} | layers)
