"""The watchdog's failure report: what each rank was last doing, and the likely culprit."""

import functools
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FrameType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PROJECT = os.path.dirname(_HERE)
_STDLIB = sysconfig.get_path("stdlib")
EXIT = "the end of the script"
# Folders whose lines count as part of a call site, but are left out of reports.
LIBRARY_FOLDERS: set[str] = set()


@dataclass
class RankStatus:
    """What a rank tells the others in each heartbeat."""

    host: str
    pid: int = 0
    gpu: str = ""  # its UUID
    address: str = ""  # with `port`, where the rank's lifeline listens
    port: int = 0
    master: str = ""  # the store's address, as this rank resolves it
    beats: int = 0
    # Or waiting, raised, lost (a loader worker), exited, terminated, or silent (no heartbeat).
    status: str = "running"
    place: str = ""
    detail: str = ""  # the collective that it waits in, or its exception
    calls: int = 0  # the checked collectives that it has entered
    torch_calls: int = 0  # all collectives, including DDP's
    conflict: list = field(default_factory=list)  # [number, this rank's call, the first rank's]


@functools.cache
def is_users(path: str) -> bool:
    """Whether a file belongs to the project, and not to Python, a library or this folder."""
    library = "-packages" + os.sep in path.removeprefix(_PROJECT)  # the project may be installed
    python = path.startswith(_STDLIB) and not path.startswith(_PROJECT + os.sep)
    return not (library or python or path.startswith((_HERE + os.sep, "<frozen")))


@functools.cache
def _short(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{os.path.basename(folder)}/{name}" if folder in LIBRARY_FOLDERS else name


def without_library_lines(text: str) -> str:
    return re.sub(r"\b\w+/\w+\.py:\d+ < ", "", text)


def describe(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The lines of the project's code among `frames`, as in `model.py:12 < train.py:80`."""
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    return " < ".join(f"{_short(path)}:{line}" for path, line in lines if is_users(path))


def _ranks(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def _grouped(texts: Mapping[int, str], separator: str) -> str:
    """One line for each distinct text, after the ranks that have it."""
    return "".join(
        f"\n  {_ranks(rank for rank in sorted(texts) if texts[rank] == text)}{separator}{text}"
        for text in dict.fromkeys(texts.values())
    )


def _minority(sides: Mapping[int, str]) -> list[int]:
    """The ranks outside the largest group, or none if there is a tie."""
    (largest, size), *others = Counter(sides.values()).most_common()
    tie = others and others[0][1] == size
    return [] if tie else [rank for rank, side in sides.items() if side != largest]


def _finding(states: Mapping[int, RankStatus], timeout: float) -> tuple[str, str]:
    """What happened, and to which ranks. A death is looked for before the errors that it causes."""

    def having(status: str) -> list[int]:
        return [rank for rank, state in states.items() if state.status == status]

    if ranks := having("silent"):
        hosts = ", ".join(dict.fromkeys(states[rank].host for rank in ranks))
        return f"A rank is dead or frozen, or cut off from the network, on {hosts}", _ranks(ranks)
    if ranks := having("lost"):
        return "A loader worker died", _ranks(ranks)
    if ranks := having("terminated"):
        return "A rank was ended by a signal", _ranks(ranks)

    if conflicts := {rank: state.conflict for rank, state in states.items() if state.conflict}:
        number, _, first = min(conflicts.values())
        sides = dict.fromkeys(having("exited"), EXIT)
        sides |= {rank: first for rank, state in states.items() if state.calls >= number}
        sides |= {rank: call for rank, (at, call, _) in conflicts.items() if at == number}
        return (
            f"The ranks disagree about collective {number}:{_grouped(sides, ': ')}\n"
            "All ranks must make the same calls. To branch on the data, use any_rank().",
            _ranks(_minority(sides)) or "undecided, neither side is the minority",
        )

    progress = {rank: (state.calls, state.torch_calls) for rank, state in states.items()}
    if ranks := [rank for rank in having("exited") if progress[rank] < max(progress.values())]:
        return "A rank exited while the others were in a collective", _ranks(ranks)
    if ranks := having("raised"):
        return "An exception was raised", _ranks(ranks)

    # The CPU runs ahead of the GPU, so a stuck rank has entered the fewest checked collectives.
    fewest = min(state.calls for state in states.values())
    behind = [rank for rank in having("running") if states[rank].calls == fewest]
    if len(behind) == len(states) > 1:
        behind = _minority({rank: state.place for rank, state in states.items()})
    return (
        f"No progress for {timeout:g} s. If the work is only slow, raise the time-out or use "
        "extra_time().",
        _ranks(behind) or "undecided, no rank stands out",
    )


def compose(states: Mapping[int, RankStatus], timeout: float) -> str:
    happened, culprit = _finding(states, timeout)
    lines = {}
    for rank, state in states.items():
        at = "last seen at" if state.status in ("silent", "exited") else "at"
        words = [f"on {state.host}:", state.status, state.detail, state.place and at, state.place]
        lines[rank] = " ".join(filter(None, words))
    if any(x.torch_calls for x in states.values()) and not any(x.calls for x in states.values()):
        happened += (
            "\nThe script calls torch's own collectives, which are not compared. If the ranks "
            "made different\ncalls, the rank named here may be only the first to fail."
        )
    body = without_library_lines(f"{happened}\nculprit: {culprit}{_grouped(lines, ' ')}")
    return f"{' The job cannot continue ':=^80}\n{body}\n{'=' * 80}"
