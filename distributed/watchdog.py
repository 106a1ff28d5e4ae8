"""Threads on each rank that notice a job that cannot go on, and end it with one report.

One posts this rank's state to the store. One keeps time, and never calls the store, which may itself hang. One waits
for the next rank to die.
"""

import atexit
import faulthandler
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import torch.distributed as c10d

from .lifeline import Lifeline
from .report import EXIT, State, compose, describe

BEAT = 0.5  # seconds between heartbeats
GRACE = 4.0  # seconds without one, after which a rank counts as dead
KEPT_KEYS = 1000  # no rank runs this many collectives ahead of another
_GONE = ("finished", "terminated")


class Watchdog:
    def __init__(
        self, store: c10d.Store, rank: int, world_size: int, timeout: float, host: int | None
    ) -> None:
        self.store, self.rank, self.world_size, self.timeout = store, rank, world_size, timeout
        self.host = host  # the rank that serves the store; None if the launcher does
        self.state = State(socket.gethostname(), os.getpid())
        self.deadlines: list[float] = []  # of the `extra_time` blocks that this rank is in
        self.folder: Path | None = None  # where to keep a report
        self.strict = False  # whether only a collective is progress, and running Python code is not
        self._extensions = 0  # grows while any rank has extra time
        self._signalled = False
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._closed, self._last_word = threading.Event(), threading.Lock()
        self._threads = [
            threading.Thread(target=job, daemon=True) for job in (self._beat, self._keep_time)
        ]
        self._lifeline: Lifeline | None = None

    def start(self, master: str | None) -> None:
        if master and self.world_size > 1:
            with suppress(OSError):
                self._lifeline = Lifeline(master)
                self.store.set(f"lifeline/{self.rank}", json.dumps(self._lifeline.address))
                self._threads.append(
                    threading.Thread(target=self._watch_next, args=[self._lifeline], daemon=True)
                )
        self._signals, self._wakeup = socket.socketpair()
        if self.world_size > 1 and threading.current_thread() is threading.main_thread():
            # When a rank dies torchrun ends the rest, and a Python handler would wait for the collective to return.
            self._wakeup.setblocking(False)
            signal.set_wakeup_fd(self._wakeup.fileno())
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, _outlive)
        os.register_at_fork(
            before=faulthandler.cancel_dump_traceback_later, after_in_child=_forget_signals
        )
        atexit.register(self._close)
        for thread in self._threads:
            thread.start()

    def hook_exceptions(self) -> None:
        show = sys.excepthook

        def hook(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            show(kind, error, trace)
            if issubclass(kind, KeyboardInterrupt):
                self._signalled = True
                self._terminate(signal.SIGINT)
            self.confess("raised", repr(error)[:200], trace)

        sys.excepthook = hook

    def confess(self, status: str, detail: str, trace: TracebackType | None) -> NoReturn:
        """End the job with a report that names this rank."""
        self.state.place = describe(reversed(list(traceback.walk_tb(trace))))
        self.state.status, self.state.detail = status, detail
        self.investigate()

    @property
    def running(self) -> bool:
        return self._threads[0].is_alive()

    def announce(self, call: str) -> None:
        """Check that the rank that first reached the next collective made this same call."""
        number = self.state.calls + 1
        first = (
            self.store.compare_set(f"call/{number}", "", call).decode()
            if self.world_size > 1
            else call
        )
        if first != call:
            self.state.conflict = [number, call, first]
        if call != EXIT:
            self.state.calls = number  # only now, or a heartbeat could show this rank as agreeing
        if first != call:
            self.investigate()
        if self.rank == 0 and self.world_size > 1 and number > KEPT_KEYS:
            self.store.delete_key(f"call/{number - KEPT_KEYS}")

    def _post(self) -> None:
        self.state.beats += 1
        if c10d.is_initialized():
            self.state.torch_calls = c10d.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
        self.store.set(f"state/{self.rank}", json.dumps(asdict(self._current())))

    def _current(self) -> State:
        return (
            replace(self.state, place=describe(_main_stack()))
            if self.state.status == "running"
            else self.state
        )

    def _beat(self) -> None:
        try:
            while not self._closed.is_set():
                self._post()
                extended = max(self.deadlines, default=0) > time.monotonic()
                self._extensions = self.store.add("extensions", int(extended))
                if self.store.check(["over"]):
                    self._exit(1)
                self._closed.wait(BEAT)
        except RuntimeError:
            self._store_lost()

    def _keep_time(self) -> None:
        # Rounds are counted, not clock time, so that a job that was suspended and continued is not late.
        progress, stalled, beats, unheard = None, 0.0, 0, 0.0
        while not self._closed.is_set():
            with suppress(
                RuntimeError
            ):  # it starts a thread, for which there may be no memory just now
                faulthandler.dump_traceback_later(
                    self.timeout + GRACE, file=2
                )  # fires if native code holds the GIL
            if select.select([self._signals], [], [], BEAT)[0]:
                if signal.SIGTERM in self._signals.recv(256) and not self._signalled:
                    self._signalled = True
                    handled = (
                        signal.getsignal(signal.SIGTERM) is not _outlive
                    )  # now: a loop's handler ends with it
                    self._threads.append(
                        threading.Thread(target=self._roll_call, args=[handled], daemon=True)
                    )
                    self._threads[-1].start()
                continue
            if self._launcher not in (None, os.getppid()):
                self._store_lost()
            stack = (
                [] if self.strict else [(frame.f_code, frame.f_lasti) for frame, _ in _main_stack()]
            )
            now = (self.state.calls, self.state.torch_calls, self._extensions, stack)
            progress, stalled = now, stalled + BEAT if now == progress else 0
            beats, unheard = self.state.beats, unheard + BEAT if beats == self.state.beats else 0
            if unheard >= self.timeout + GRACE:
                self._store_lost()
            if stalled - BEAT < self.timeout <= stalled and self.state.status != "finished":
                threading.Thread(target=self.investigate, daemon=True).start()

    def _watch_next(self, lifeline: Lifeline) -> None:
        other = (self.rank + 1) % self.world_size
        with suppress(RuntimeError):  # the heartbeat reports a lost store
            while not self.store.check([f"lifeline/{other}"]):
                if self._closed.wait(BEAT):
                    return
            if (
                lifeline.connect(tuple(json.loads(self.store.get(f"lifeline/{other}"))))
                and not self._closed.is_set()
            ):
                lifeline.wait()
                if not self._closed.wait(BEAT) and self.state.status != "finished":
                    # Its last word is enough if it had one, so an ordinary end reads one state and not all.
                    status = State(**json.loads(self.store.get(f"state/{other}"))).status
                    if status not in _GONE:
                        status = self._survey(GRACE)[other].status
                    if status == "silent" or (status == "terminated" and not self._signalled):
                        self.investigate()

    def _read_states(self) -> list[State]:
        keys = [f"state/{rank}" for rank in range(self.world_size)]
        if self.store.check(keys):
            return [State(**json.loads(text)) for text in self.store.multi_get(keys)]
        return [
            State(**json.loads(self.store.get(key))) if self.store.check([key]) else State()
            for key in keys
        ]

    def _survey(self, grace: float) -> list[State]:
        """Every rank's state, once each has had a new heartbeat or `grace` seconds have passed."""
        try:
            states = before = self._read_states()
            for _ in range(round(grace / BEAT)):
                if self._closed.wait(BEAT):  # this rank is done, and the store may go
                    return states
                states = self._read_states()
                silent = [
                    new
                    for old, new in zip(before, states)
                    if new.beats == old.beats and new.status not in _GONE
                ]
                if not silent:
                    break
        except RuntimeError:
            self._store_lost()
        for state in silent:
            state.status, state.detail = "silent", ""
        return states

    def investigate(self) -> NoReturn:
        """Find the culprit and end the job."""
        deadline = time.monotonic() + min(self.timeout, 20)
        while True:
            states = self._survey(GRACE)
            if self._signalled and any(state.status == "terminated" for state in states):
                self._terminate(
                    signal.SIGTERM
                )  # an ordinary stop, in which another rank was quicker
            # To tell who is the minority, the slower ranks must arrive too.
            number = self.state.conflict[0] if self.state.conflict else 0
            coming = any(
                state.status in ("running", "waiting") and state.calls < number for state in states
            )
            if not coming or time.monotonic() > deadline:
                frozen = [
                    state.pid
                    for state in states
                    if (state.status, state.host) == ("silent", self.state.host)
                ]
                self.end_job(compose(states, self.timeout), keep=True, frozen=frozen)

    def _roll_call(self, handled: bool) -> None:
        """After SIGTERM: is this an ordinary stop, or torchrun clearing up after a rank that failed?"""
        states = self._survey(
            3 * GRACE
        )  # patient, because a false alarm here would cost the last checkpoint
        if any(state.status in ("silent", "raised", "lost") or state.conflict for state in states):
            self.investigate()
        if not handled and self.state.status != "finished":
            self._terminate(signal.SIGTERM)

    def _store_lost(self) -> NoReturn:
        self._last_word.acquire()  # several threads notice; the first ends the process
        if self.host is None and os.environ.get("LOCAL_RANK") == "0":
            self._publish(
                "error: the launcher is gone or does not answer, so the ranks end too.", keep=False
            )
        elif self.host is not None and self.rank == 1:
            self._publish(
                compose([State(status="silent"), self._current()], self.timeout), keep=True
            )
        else:
            time.sleep(2 * BEAT)  # let that rank speak before the launcher ends it
        os._exit(1)

    def end_job(self, text: str, keep: bool = False, frozen: Sequence[int] = ()) -> NoReturn:
        """Print `text` unless another rank has spoken first, and end every rank."""
        with suppress(RuntimeError):
            threading.Timer(
                3 * GRACE, os._exit, [1]
            ).start()  # a full pipe would hold the words back for ever
        with suppress(RuntimeError):
            if self.store.add("speakers", 1) == 1:
                self._publish(text, keep)
                self.store.set("over", "")
                for (
                    pid
                ) in frozen:  # a stopped rank can then end too; torchrun would wait 30 s for it
                    with suppress(OSError):
                        os.kill(pid, signal.SIGCONT)
            else:
                time.sleep(GRACE)  # the heartbeat ends us sooner, once the speaker is done
        self._exit(1)

    def _publish(self, text: str, keep: bool) -> None:
        if keep and self.folder is not None:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                with open(
                    self.folder / "failures.txt", "a", encoding="utf-8", errors="backslashreplace"
                ) as file:
                    file.write(f"{time.ctime()}\n{text}\n")
        with suppress(OSError):
            print(f"\n{text}\n", end="", file=sys.stderr, flush=True)

    def _terminate(self, number: int) -> NoReturn:
        self.state.status, self.state.detail = "terminated", ""
        with suppress(RuntimeError):
            self._post()
        self._exit(128 + number)

    def _exit(self, code: int) -> NoReturn:
        if self.rank == self.host:
            time.sleep(3 * BEAT)  # the others learn of the end from our store
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(code)  # the main thread may be inside a collective for good

    def _close(self) -> None:
        if os.getpid() != self.state.pid:
            return
        self.state.status, self.state.place, self.state.detail = "finished", "", ""
        self.announce(EXIT)  # a rank that leaves early is found at once, not after the time-out
        self._post()
        while self.rank == self.host and any(
            state.status not in _GONE for state in self._read_states()
        ):
            if any(state.status == "silent" for state in self._survey(self.timeout)):
                self.investigate()
        self._closed.set()
        self._wakeup.send(b"\0")
        if self._lifeline:
            self._lifeline.let_go()
        for thread in self._threads:
            thread.join()  # a thread inside torch's code would abort the interpreter's shutdown
        faulthandler.dump_traceback_later(
            self.timeout + GRACE, file=2, exit=True
        )  # NCCL can hang in its teardown
        if c10d.is_initialized():
            c10d.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()


def _main_stack() -> list:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return list(traceback.walk_stack(frame)) if frame else []


def _outlive(*_: object) -> None:
    """Live through SIGTERM for as long as the roll call takes."""


def _forget_signals() -> None:
    signal.set_wakeup_fd(-1)
    if signal.getsignal(signal.SIGTERM) is _outlive:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
