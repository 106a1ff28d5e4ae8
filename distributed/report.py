"""From what every rank was last doing to a report that names the one at fault."""

import functools
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PROJECT = os.path.dirname(_HERE)
_STDLIB = sysconfig.get_path("stdlib")
EXIT = "the end of the script"
PLUMBING: set[str] = (
    set()
)  # folders whose lines tell collectives apart, but would only clutter a report


@dataclass
class State:
    """What a rank tells the others at each heartbeat."""

    host: str = "?"
    pid: int = 0
    beats: int = 0
    status: str = (
        "running"  # or waiting, raised, lost, finished, terminated; `silent` is the others' finding
    )
    place: str = ""
    detail: str = ""  # the collective that it waits in, or its exception
    calls: int = 0  # checked collectives entered
    torch_calls: int = 0  # all collectives entered, DDP's too
    conflict: list = field(
        default_factory=list
    )  # number, this rank's call, the call of whoever came first


@functools.cache
def is_users(path: str) -> bool:
    library = "-packages" + os.sep in path.removeprefix(
        _PROJECT
    )  # the project may itself be installed
    python = path.startswith(_STDLIB) and not path.startswith(_PROJECT + os.sep)
    return not (library or python or path.startswith((_HERE + os.sep, "<frozen")))


@functools.cache
def _short(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{os.path.basename(folder)}/{name}" if folder in PLUMBING else name


def without_plumbing(text: str) -> str:
    return re.sub(r"\b\w+/\w+\.py:\d+ < ", "", text)


def describe(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The lines of the user's code among `frames`, in their order."""
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    return " < ".join(f"{_short(path)}:{line}" for path, line in lines if is_users(path))


def _ranks(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def _minority(sides: dict[int, str]) -> list[int]:
    """The ranks outside the largest side; none if there is no single largest."""
    (largest, size), *others = Counter(sides.values()).most_common()
    return (
        []
        if others and others[0][1] == size
        else [rank for rank, side in sides.items() if side != largest]
    )


def _verdict(states: list[State], timeout: float) -> tuple[str, str, str]:
    """What happened, who did it, and what usually causes it. A cause comes before the errors that follow from it."""

    def having(*statuses: str) -> list[int]:
        return [rank for rank, state in enumerate(states) if state.status in statuses]

    if ranks := having("silent"):
        cause = "It was killed (by the system, for want of memory?), crashed in native code, was stopped, or lost its "
        return (
            "A rank is dead or frozen",
            _ranks(ranks),
            cause + "network. Look at dmesg on its host.",
        )
    if ranks := having("lost"):
        cause = "The system killed it for want of memory (see dmesg), or a decoder crashed. Try fewer --workers."
        return "A loader worker died", _ranks(ranks), cause
    if ranks := having("terminated"):
        return "A rank was told to end", _ranks(ranks), "Someone sent a signal to this rank alone."

    early = "A break, return or sys.exit on some ranks only, or loaders of unequal length. Decide with any_rank()."
    if conflicts := [state.conflict for state in states if state.conflict]:
        number, _, first = min(conflicts)
        sides = {rank: first for rank, state in enumerate(states) if state.calls >= number}
        sides |= {rank: EXIT for rank in having("finished") if states[rank].calls < number}
        sides |= {
            rank: state.conflict[1]
            for rank, state in enumerate(states)
            if state.conflict[:1] == [number]
        }
        calls = {
            call: [rank for rank in sorted(sides) if sides[rank] == call] for call in sides.values()
        }
        listing = "".join(f"\n  {_ranks(ranks)}: {call}" for call, ranks in calls.items())
        branch = (
            "A collective that only some ranks reach: under `if is_primary()`, or after an early return or a branch\n"
            "that depends on the data. Decide with any_rank(), so that all ranks take the same path."
        )
        culprit = _ranks(_minority(sides)) or "undecided, neither side is the minority"
        return (
            f"The ranks disagree about collective {number}:{listing}",
            culprit,
            early if EXIT in calls else branch,
        )

    progress = [(state.calls, state.torch_calls) for state in states]
    if ranks := [rank for rank in having("finished") if progress[rank] < max(progress)]:
        return "A rank ended while the others needed it", _ranks(ranks), early
    if ranks := having("raised"):
        return "An exception was raised", _ranks(ranks), "See its traceback above."

    # The host runs ahead of its GPU, so the stuck rank is the one that has entered the fewest collectives.
    behind = [rank for rank in having("running") if progress[rank] == min(progress)]
    if len(behind) == len(states) > 1:
        behind = _minority({rank: state.place for rank, state in enumerate(states)})
    cause = (
        "A stuck data loader or disk, an endless loop, or work on one rank that takes longer than the time-out.\n"
        "If it is only slow, raise the time-out or put it under `with extra_time(seconds):`."
    )
    if not behind:
        cause += "\nIf all ranks wait for each other, suspect the network or a GPU; NCCL_DEBUG=INFO tells more."
    return (
        f"No progress for {timeout:g} s",
        _ranks(behind) or "undecided, no rank is behind the others",
        cause,
    )


def compose(states: list[State], timeout: float) -> str:
    happened, culprit, cause = _verdict(states, timeout)
    groups: dict[str, list[int]] = {}
    for rank, state in enumerate(states):
        place = (
            state.place and f"{'last seen ' if state.status == 'silent' else ''}at {state.place}"
        )
        line = " ".join(filter(None, [f"on {state.host}: {state.status}", state.detail, place]))
        groups.setdefault(line, []).append(rank)
    places = "\n".join(f"  {_ranks(ranks)} {line}" for line, ranks in groups.items())
    report = f"{' The job cannot go on ':=^80}\n{happened}\nculprit: {culprit}\n{places}\nUsual cause: {cause}\n"
    return without_plumbing(report) + "=" * 80
