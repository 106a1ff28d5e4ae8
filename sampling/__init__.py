"""The modes of sample.py (docs/sampling.md).

A mode is a function `(model, job, *, flags...)` that returns `Samples`. Its keywords are the flags
that it takes, and those without a default are the flags that choose it. With `**options` it also
takes the keywords of the model's `generate`.
"""

import inspect
from collections.abc import Callable, Collection

from cli.models import LoadedModel
from errors import UserError
from model.kinds import keywords

from . import completion, gan, generator, tokenizer
from .output import Samples

Mode = Callable[..., Samples]

MODES: dict[str, Mode] = {
    mode.__name__: mode
    for mode in (
        *(generator.generate, generator.one_prior, generator.both_priors),
        *(tokenizer.reconstruct, tokenizer.decode),
        *(completion.translate, completion.vary, completion.inpaint),
        *(completion.predict, completion.extend),
        *(gan.mix_styles, gan.edit, gan.from_latents, gan.from_seeds),
    )
}


def modes_of(model: LoadedModel) -> list[Mode]:
    """Its kind's own modes, and then those that follow from the network's interface."""
    modes = [MODES[mode] if isinstance(mode, str) else mode for mode in model.kind.modes]
    if "input" in model.options:
        modes.insert(0, completion.translate)
    if model.is_tokenizer:
        modes += [tokenizer.reconstruct, tokenizer.decode]
    if model.generates:
        modes.append(generator.generate)
    return modes


def choose_mode(model: LoadedModel, typed: Collection[str]) -> Mode:
    """The first mode whose required flags are all typed."""
    needs = []
    partly_typed: list[tuple[str, str]] = []  # a typed flag, and one that it needs
    for mode in modes_of(model):
        own = keywords(mode, 2)
        required = [name for name, x in own.items() if x.default is x.empty]
        missing = [name for name in required if name not in typed]
        if not missing:
            if unused := [(flag, more) for flag, more in partly_typed if flag not in own]:
                others = dict.fromkeys(more for flag, more in unused if flag == unused[0][0])
                raise UserError(f"--{unused[0][0]} needs --{' or --'.join(others)} with {model}.")
            return mode
        partly_typed += [(name, missing[0]) for name in required if name in typed]
        needs.append(" with ".join(f"--{name}" for name in required))
    if not needs:
        raise UserError(f"{model} is no Tokenizer and has no `generate`. See docs/editing.md.")
    raise UserError(f"{model} generates no new samples. Give it {' or '.join(needs)}.")


def takes_options(mode: Mode) -> bool:
    return any(x.kind is x.VAR_KEYWORD for x in inspect.signature(mode).parameters.values())
