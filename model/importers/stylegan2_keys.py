"""What each upstream calls our tensors.

A table maps our state-dict keys to theirs, for as many levels and mapping layers as their keys speak of. It lists the
optional tensors too: what a network needs is decided later, by its config.
"""

import re
from collections.abc import Collection

_MAX_LEVELS = 12  # 8192 pixels


def rosinality_generator(n_level: int, n_mlp: int) -> dict[str, str]:
    table = {"synthesis.const": "input.input"}
    for index in range(n_mlp):
        table |= _affine(f"mapping.layers.{index}", f"style.{index + 1}.")
    for index, (ours, _) in enumerate(_styled_convs(n_level)):
        theirs = f"convs.{index - 1}" if index else "conv1"
        table |= _styled(ours, theirs + ".", "conv.weight", "activate.bias", "conv.modulation.")
        table |= {
            f"{ours}.noise_gain": f"{theirs}.noise.weight",
            f"{ours}.noise": f"noises.noise_{index}",
        }
    for level in range(n_level):
        theirs = f"to_rgbs.{level - 1}." if level else "to_rgb1."
        table |= _styled(
            f"synthesis.blocks.{level}.to_image", theirs, "conv.weight", "bias", "conv.modulation."
        )
    return table


def rosinality_discriminator(n_level: int) -> dict[str, str]:
    table = _affine(f"from_image.{n_level - 1}", "convs.0.", "0.weight", "1.bias")
    for level in range(1, n_level):
        theirs = f"convs.{n_level - level}."
        table |= _affine(f"blocks.{level}.conv", theirs + "conv1.", "0.weight", "1.bias")
        table |= _affine(f"blocks.{level}.down", theirs + "conv2.", "1.weight", "2.bias")
        table[f"blocks.{level}.skip.weight"] = theirs + "skip.1.weight"
    table |= _affine("conv", "final_conv.", "0.weight", "1.bias")
    return table | _affine("dense", "final_linear.0.") | _affine("out", "final_linear.1.")


def nvlabs_generator(keys: Collection[str]) -> dict[str, str]:
    n_level = count_levels(keys, r"synthesis\.b(\d+)\.")
    table = {"w_avg": "mapping.w_avg", "synthesis.const": "synthesis.b4.const"}
    table |= _mapping(count(keys, r"mapping\.fc(\d+)"), "mapping.embed", "mapping.fc", ".")
    for ours, level in _styled_convs(n_level):
        theirs = f"synthesis.b{4 << level}.{'conv0' if ours.endswith('up') else 'conv1'}."
        table |= _styled(ours, theirs, "weight", "bias", "affine.")
        table |= {
            f"{ours}.noise_gain": theirs + "noise_strength",
            f"{ours}.noise": theirs + "noise_const",
        }
    for level in range(n_level):
        theirs = f"synthesis.b{4 << level}.torgb."
        table |= _styled(f"synthesis.blocks.{level}.to_image", theirs, "weight", "bias", "affine.")
    return table


def nvlabs_discriminator(keys: Collection[str]) -> dict[str, str]:
    n_level = count_levels(keys, r"b(\d+)\.")
    table = _affine(f"from_image.{n_level - 1}", f"b{2 << n_level}.fromrgb.")
    for level in range(1, n_level):
        ours, theirs = f"blocks.{level}.", f"b{4 << level}."
        table |= _affine(ours + "conv", theirs + "conv0.") | _affine(
            ours + "down", theirs + "conv1."
        )
        table[ours + "skip.weight"] = theirs + "skip.weight"
    table |= _affine("conv", "b4.conv.") | _affine("dense", "b4.fc.") | _affine("out", "b4.out.")
    return table | _mapping(count(keys, r"mapping\.fc(\d+)"), "mapping.embed", "mapping.fc", ".")


def tensorflow_generator(n_level: int, n_mlp: int) -> dict[str, str]:
    table = {"w_avg": "dlatent_avg", "synthesis.const": "synthesis/4x4/Const/const"}
    table |= _mapping(n_mlp, "mapping/LabelEmbed", "mapping/Dense", "/")
    for index, (ours, level) in enumerate(_styled_convs(n_level)):
        layer = "Conv" if level == 0 else "Conv0_up" if ours.endswith("up") else "Conv1"
        theirs = f"synthesis/{_scope(level)}{layer}/"
        table |= _styled(ours, theirs, "weight", "bias", "mod_")
        table |= {
            f"{ours}.noise_gain": theirs + "noise_strength",
            f"{ours}.noise": f"synthesis/noise{index}",
        }
    for level in range(n_level):
        theirs = f"synthesis/{_scope(level)}ToRGB/"
        table |= _styled(f"synthesis.blocks.{level}.to_image", theirs, "weight", "bias", "mod_")
    return table


def tensorflow_discriminator(n_level: int, n_mlp: int) -> dict[str, str]:
    table = _affine(f"from_image.{n_level - 1}", _scope(n_level - 1) + "FromRGB/")
    for level in range(1, n_level):
        ours, theirs = f"blocks.{level}.", _scope(level)
        table |= _affine(ours + "conv", theirs + "Conv0/") | _affine(
            ours + "down", theirs + "Conv1_down/"
        )
        table[ours + "skip.weight"] = theirs + "Skip/weight"
    table |= (
        _affine("conv", "4x4/Conv/") | _affine("dense", "4x4/Dense0/") | _affine("out", "Output/")
    )
    return table | _mapping(n_mlp, "LabelEmbed", "Mapping", "/")


def count(keys: Collection[str], pattern: str) -> int:
    """How many different numbers the pattern's group finds at the start of the keys."""
    return len({match[1] for key in keys if (match := re.match(pattern, key))})


def count_levels(keys: Collection[str], pattern: str, uncounted: int = 0) -> int:
    return max(1, min(count(keys, pattern) + uncounted, _MAX_LEVELS))


def _styled_convs(n_level: int) -> list[tuple[str, int]]:
    """Our name and the level of each convolution of the generator, in running order."""
    layers = [
        (f"synthesis.blocks.{level}.{name}", level)
        for level in range(n_level)
        for name in ("up", "conv")
    ]
    return layers[1:]


def _affine(ours: str, prefix: str, weight: str = "weight", bias: str = "bias") -> dict[str, str]:
    return {f"{ours}.weight": prefix + weight, f"{ours}.bias": prefix + bias}


def _styled(ours: str, prefix: str, weight: str, bias: str, style: str) -> dict[str, str]:
    return _affine(ours, prefix, weight, bias) | _affine(f"{ours}.style", prefix + style)


def _mapping(depth: int, embed: str, layer: str, separator: str) -> dict[str, str]:
    table = _affine("mapping.embed", embed + separator)
    for index in range(depth):
        table |= _affine(f"mapping.layers.{index}", f"{layer}{index}{separator}")
    return table


def _scope(level: int) -> str:
    return f"{4 << level}x{4 << level}/"
