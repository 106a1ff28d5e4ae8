"""A researcher's own trainer, with changes."""

from support.vqvae import TINY

BACKWARD = "            run.backward(shared.weighted_sum(args, losses))\n"

BEFORE_EVAL = "        if run.eval_due:\n"

BEFORE_RUN = "    cap = 2**21"

OWN_VAL_LOSS = "            validate(run, step, ema or model)\n"


def before(anchor, text):
    return anchor, text + anchor


def val_loss(expression):
    return OWN_VAL_LOSS, f"            run.log(val_loss={expression})\n"


def scaled_loss(factor):
    return before(BACKWARD, f"            losses['mse'] = losses['mse'] * ({factor})\n")


def vqvae(jobs, *edits):
    return jobs.edited("train_vqvae.py", *edits)


def run(jobs, script, *flags, out="run", **options):
    return jobs.run(script, "demo", TINY, "--out", out, *flags, **options)


MINIMAL = """
import torch, training
from dataset import Pictures
from training import Run, flags

@training.command
def main():
    args = training.setup(flags.TrainingParser("", "line", {}, batch=6, lr=0.1, iter=4))
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.5)
    state = {}
    run = Run(args, Pictures("demo", (2, 2)), model=model, optimizer=optimizer, **state)
    for step in run.steps():
        for image, _ in run.micro_batches():
            run.backward(model(image.mean((2, 3)) + run.randn(len(image), 3) * run.rand(len(image), 1)).square().mean())
        run.average_gradients(model)
        run.log(lr=optimizer.param_groups[0]["lr"])
        run.step(optimizer)
        for scheduler in state.values():
            scheduler.step()

main()
"""


def minimal(jobs, *edits):
    text = MINIMAL
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return jobs.script(text)
