"""The watchdog: threads on each rank that notice a hang or a death, and end the job with a report.

One thread posts this rank's state to the store as a heartbeat. One keeps time, and never calls the
store, because that call could hang. Two more watch lifelines to the next rank and to the store.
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
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import FrameType, TracebackType
from typing import NoReturn

import torch.distributed as c10d

from . import network
from .report import EXIT, RankStatus, compose, describe

BEAT = 0.5  # seconds between heartbeats
GRACE = 4.0  # seconds without a heartbeat, after which a report calls a rank silent
KEPT_KEYS = 1000  # no rank runs this many collectives ahead of another
_ENDED = ("exited", "terminated")


class Watchdog:
    store: c10d.Store  # set by `meet`

    def __init__(
        self, rank: int, local_rank: int, world_size: int, timeout: float, store_rank: int | None
    ) -> None:
        self.local_rank = local_rank
        self.rank = rank
        self.world_size = world_size
        self.timeout = timeout
        self.store_rank = store_rank  # the rank that serves the store; None if the launcher does
        self.state = RankStatus(socket.gethostname(), os.getpid())
        self.members: list[RankStatus] = []  # every rank's state when the ranks met
        self.deadlines: list[float] = []  # of the `extra_time` blocks that this rank is in
        self.folder: Path | None = None  # where to write failures.txt
        self.strict = False  # if set, only collectives and `extra_time` count as progress
        self.running = False
        self.wants_restart = False  # if set, the process ends with exit code 1, even on success
        self._node = os.environ.get("GROUP_RANK", "0")  # torchrun's number for this node
        self._last_place = ""
        self._reported = False
        self._extensions = 0  # grows while any rank has extra time
        self._signalled = False
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._closed = threading.Event()
        self._printing = threading.RLock()
        self._leaving = threading.Lock()
        self._threads: list[threading.Thread] = []

    def meet(self, store: c10d.Store, seconds: float) -> c10d.Store:
        """Waits for all ranks, and returns a part of the store that no earlier attempt has used.

        torchrun's store outlives a restart, and its restart count differs between nodes. So each
        rank takes a ticket, and uses only a prefix that rank 0 published after seeing that ticket.
        """
        ticket = store.add("tickets", 1)
        began = time.monotonic()
        warned = False
        keys = [f"state/{rank}" for rank in range(self.world_size)]
        store.compare_set("attempt", "", "0 0")
        while True:
            if self.rank == 0:
                store.set("attempt", f"{ticket} {store.add('tickets', 0)}")
            prefix, last_ticket = store.get("attempt").decode().split()
            attempt = c10d.PrefixStore(prefix, store)
            if int(last_ticket) >= ticket:
                attempt.set(keys[self.rank], json.dumps(asdict(self.state)))
                if self.rank == 0 and attempt.check(keys):
                    attempt.set("met", "")
                if attempt.check(["met"]):
                    break
            waited = time.monotonic() - began
            if waited > seconds + (5 if self.rank else 0):  # rank 0 knows more, so it goes first
                missing = [n for n, key in enumerate(keys) if not attempt.check([key])]
                culprits = ", ".join(f"rank {n}" for n in ([0] if self.rank else missing))
                sys.exit(f"Not every rank reached init() in {seconds:g} s.\nculprit: {culprits}")
            if self.rank == 0 and waited > 60 and not warned:
                warned = True
                _say(f"Still waiting for all {len(keys)} ranks to start, for up to {seconds:g} s.")
            time.sleep(0.05)
        self.store = attempt.clone()  # a client serves one call at a time, and torch's calls block
        self.members = self._read_states()
        return attempt

    def start(self) -> None:
        self.running = True
        self._signals, self._wakeup = socket.socketpair()
        if self.world_size > 1:
            self._spawn(self._watch_next_rank)
            if threading.current_thread() is threading.main_thread():
                # A Python signal handler would not run until the current collective returns.
                self._wakeup.setblocking(False)
                signal.set_wakeup_fd(self._wakeup.fileno())
                if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                    signal.signal(signal.SIGTERM, _defer_sigterm)
        os.register_at_fork(
            before=faulthandler.cancel_dump_traceback_later, after_in_child=_restore_signals
        )
        atexit.register(self._close)
        self._spawn(self._send_heartbeats)
        self._spawn(self._keep_time)

    def watch_store(self, address: tuple[str, int]) -> None:
        """From now on, ends this rank if the store dies. Calls to it could block for minutes."""

        def watch() -> None:
            try:
                if network.lifeline_breaks(address, 35, self._closed):
                    raise ConnectionError("the connection broke")
            except OSError as error:
                self._store_lost(f"{address[0]}:{address[1]}: {error}")

        self._spawn(watch)

    def hook_exceptions(self) -> None:
        """From now on, an uncaught exception on this rank ends the job with a report."""
        show = sys.excepthook

        def hook(kind: type, error: BaseException, trace: TracebackType | None) -> None:
            show(kind, error, trace)
            if isinstance(error, KeyboardInterrupt):
                self._signalled = True
                self._terminate(signal.SIGINT)
            self.report_failure("raised", repr(error)[:200], trace)

        sys.excepthook = hook

    def announce(self, call: str) -> None:
        """Checks that the first rank to reach the next collective made this same call."""
        number = self.state.calls + 1
        first = self.store.compare_set(f"call/{number}", "", call).decode()
        if first != call:
            self.state.conflict = [number, call, first]
        if call != EXIT:
            self.state.calls = number  # only now, or a heartbeat could show this rank as agreeing
        if first != call:
            self.investigate()
        if self.rank == 0 and number > KEPT_KEYS:
            self.store.delete_key(f"call/{number - KEPT_KEYS}")

    def report_failure(self, status: str, detail: str, trace: TracebackType | None) -> NoReturn:
        """Ends the job with a report that names this rank."""
        self.state.place = describe(reversed(list(traceback.walk_tb(trace))))
        self.state.status = status
        self.state.detail = detail
        self.investigate()

    def investigate(self) -> NoReturn:
        """Collects every rank's state, and ends the job with a report."""
        deadline = time.monotonic() + min(self.timeout, 20)
        number = self.state.conflict[0] if self.state.conflict else 0
        while True:
            states = self._survey(GRACE)
            if self._signalled and any(state.status == "terminated" for state in states):
                self._terminate(signal.SIGTERM)  # a normal stop, in which another rank was quicker
            # After a mismatch, the slower ranks must arrive too before we know the minority.
            coming = any(x.status in ("running", "waiting") and x.calls < number for x in states)
            if not coming or time.monotonic() > deadline:
                frozen = [
                    x.pid for x in states if (x.status, x.host) == ("silent", self.state.host)
                ]
                report = compose(dict(enumerate(states)), self.timeout)
                self.end_job(report, keep=True, frozen=frozen)

    def end_job(self, text: str, keep: bool = False, frozen: Sequence[int] = ()) -> NoReturn:
        """Ends every rank. Each node prints `text`, unless another rank has reported first."""
        self._printing.acquire()  # so the heartbeat thread cannot exit before the report is kept
        own = json.dumps([self.rank, text])
        try:
            if self.store.compare_set("report", "", own).decode() == own:
                _exit_soon()
                if keep:
                    self._keep(text)
                for pid in frozen:  # so that it can exit too; torchrun would wait 30 s for it
                    with suppress(OSError):
                        os.kill(pid, signal.SIGCONT)
            self._print_report()
        except RuntimeError:
            self._store_lost()

    def _print_report(self) -> NoReturn:
        """Prints the job's report, if this is the first rank on its node to do so, and exits."""
        self._printing.acquire()
        _, text = json.loads(self.store.get("report"))
        first = self.store.add(f"printed/{self.state.host}/{self._node}", 1) == 1
        self._reported = True
        _exit_soon()
        if first:
            _say(text)
        else:
            time.sleep(BEAT)  # let that rank print before the launcher ends it
        self._exit(1)

    def _spawn(self, target: Callable[..., object], *arguments: object) -> None:
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _current_state(self) -> RankStatus:
        if self.state.status != "running":
            return self.state
        self._last_place = describe(_main_stack()) or self._last_place
        return replace(self.state, place=self._last_place)

    def _post(self) -> None:
        self.state.beats += 1
        if group := c10d.group.WORLD:
            self.state.torch_calls = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        self.store.set(f"state/{self.rank}", json.dumps(asdict(self._current_state())))

    def _read_states(self) -> list[RankStatus]:
        keys = [f"state/{rank}" for rank in range(self.world_size)]
        return [RankStatus(**json.loads(text)) for text in self.store.multi_get(keys)]

    def _send_heartbeats(self) -> None:
        try:
            while not self._closed.is_set():
                self._post()
                extended = max(self.deadlines, default=0) > time.monotonic()
                self._extensions = self.store.add("extensions", int(extended))
                if self.store.check(["report"]):
                    self._print_report()
                self._closed.wait(BEAT)
        except RuntimeError:
            self._store_lost()

    def _keep_time(self) -> None:
        # This counts rounds and not clock time, so a job may be suspended and continued.
        progress = None
        stalled = 0.0
        beats = 0
        unheard = 0.0
        while not self._closed.is_set():
            with suppress(RuntimeError):  # there may be no memory for its thread
                # This fires if native code holds the GIL, so that this loop cannot run.
                faulthandler.dump_traceback_later(self.timeout + GRACE, file=2)
            if select.select([self._signals], [], [], BEAT)[0]:
                if signal.SIGTERM in self._signals.recv(256) and not self._signalled:
                    self._signalled = True
                    # Look now: a training loop removes its handler when it ends.
                    handled = signal.getsignal(signal.SIGTERM) is not _defer_sigterm
                    self._spawn(self._after_sigterm, handled)
                continue
            lines = [] if self.strict else [line for _, line in _main_stack()]
            now = (self.state.calls, self.state.torch_calls, self._extensions, lines)
            stalled = stalled + BEAT if now == progress else 0
            progress = now
            last_beats, beats = beats, self.state.beats
            unheard = unheard + BEAT if beats == last_beats else 0
            if unheard >= self.timeout + GRACE or self._launcher not in (None, os.getppid()):
                self._store_lost()
            if stalled - BEAT < self.timeout <= stalled and self.state.status != "exited":
                self._spawn(self.investigate)

    def _watch_next_rank(self) -> None:
        rank = (self.rank + 1) % self.world_size
        address = self.members[rank].address, self.members[rank].port
        # If a firewall forbids the lifeline, the time-out remains. Others report a lost store.
        with suppress(OSError, RuntimeError):
            if network.lifeline_breaks(address, 5, self._closed) and self.state.status != "exited":
                # At a normal end, its own state is enough, and we need not read all the others.
                status = json.loads(self.store.get(f"state/{rank}"))["status"]
                if status not in _ENDED:
                    status = self._survey(GRACE)[rank].status
                if status == "silent" or (status == "terminated" and not self._signalled):
                    self.investigate()

    def _survey(self, seconds: float) -> list[RankStatus]:
        """Every rank's state, once each has sent a new heartbeat or `seconds` have passed."""
        try:
            states = before = self._read_states()
            for _ in range(max(1, round(seconds / BEAT))):
                if self._closed.wait(BEAT):  # this rank is done, and the store may go
                    return states
                states = self._read_states()
                quiet = [new for old, new in zip(before, states) if new.beats == old.beats]
                if not (silent := [state for state in quiet if state.status not in _ENDED]):
                    break
        except RuntimeError:
            self._store_lost()
        for state in silent:
            state.status = "silent"
            state.detail = ""
        return states

    def _after_sigterm(self, handled: bool) -> None:
        """Tells a normal stop from torchrun cleaning up after a rank that failed."""
        states = self._survey(3 * GRACE)  # patient: a false alarm would cost the last checkpoint
        if any(state.status in ("silent", "raised", "lost") or state.conflict for state in states):
            self.investigate()
        if not handled and self.state.status != "exited":
            self._terminate(signal.SIGTERM)

    def _store_lost(self, reason: str = "") -> NoReturn:
        """Ends this rank without the store. One rank on each node says why."""
        self._leaving.acquire()  # several threads may notice; the first ends the process
        _exit_soon()
        own_launcher = self.store_rank is None and self._node == "0"  # it serves the store
        if not self.members:
            _say(f"error: rank {self.rank} cannot meet the others at {reason}")
        elif self._reported or (self.local_rank and (self.rank, self.store_rank) != (1, 0)):
            time.sleep(2 * BEAT)  # let the other rank print before the launcher ends it
        elif own_launcher or self._launcher not in (None, os.getppid()):
            _say("error: the launcher is gone or does not answer, so the ranks end too.")
        else:
            server = RankStatus(self.members[0].host, status="silent")
            report = compose({0: server, self.rank: self._current_state()}, self.timeout)
            self._keep(report)
            _say(report)
        os._exit(1)

    def _keep(self, report: str) -> None:
        if self.folder is not None:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                with open(self.folder / "failures.txt", "ab") as file:
                    file.write(f"{time.ctime()}\n{report}\n".encode(errors="backslashreplace"))

    def _terminate(self, number: int) -> NoReturn:
        self.state.status = "terminated"
        self.state.detail = ""
        with suppress(RuntimeError):
            self._post()
        self._exit(128 + number)

    def _exit(self, code: int) -> NoReturn:
        several_nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1
        if self.rank == 0 and (self.store_rank == 0 or several_nodes):
            time.sleep(3 * BEAT)  # the store ends with us, and the other ranks still need it
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(code)  # the main thread may be stuck in a collective

    def _close(self) -> None:
        if os.getpid() != self.state.pid:  # a forked child
            return
        self.state.status = "exited"
        self.state.place = self._last_place
        self.state.detail = ""
        self.announce(EXIT)  # so a rank that exits early is found at once
        self._post()
        serving = self.rank == self.store_rank
        while serving and any(state.status not in _ENDED for state in self._read_states()):
            if any(state.status == "silent" for state in self._survey(self.timeout)):
                self.investigate()
        self._closed.set()
        self._wakeup.send(b"\0")
        for thread in self._threads:
            thread.join()  # a thread inside torch's code would abort the interpreter's shutdown
        # NCCL can hang in its teardown.
        faulthandler.dump_traceback_later(self.timeout + GRACE, file=2, exit=True)
        if c10d.is_initialized():
            c10d.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
        if self.wants_restart:
            self._exit(1)


def _exit_soon() -> None:
    """A full pipe or a stuck disk could block a report for ever."""
    with suppress(RuntimeError):  # there may be no memory for a thread
        threading.Timer(3 * GRACE, os._exit, [1]).start()


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"\n{text}\n", end="", file=sys.stderr, flush=True)


def _main_stack() -> list[tuple[FrameType, int]]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return list(traceback.walk_stack(frame)) if frame else []


def _defer_sigterm(*_: object) -> None:
    """Keeps the process alive until `_after_sigterm` has checked whether another rank failed."""


def _restore_signals() -> None:
    signal.set_wakeup_fd(-1)
    if signal.getsignal(signal.SIGTERM) is _defer_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
