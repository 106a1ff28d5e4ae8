"""A rank's micro-batches, read one step ahead.

So a rank that gets no more data can still do the step that the others have begun, ask for a stop in it, and save.
"""

from collections.abc import Iterator
from typing import Any

import distributed as dist
from errors import UserError
from runtime.evaluation import mostly_unreadable
from runtime.stop import stop


class Feed:
    def __init__(self, loader: Iterator, count: int, micro_batch: int) -> None:
        self._loader, self._count, self._micro_batch = loader, count, micro_batch
        self.error: Exception | None = None
        self._ahead = self._read()

    @property
    def stopping(self) -> bool:
        """Whether this rank asks for the run to end with this step."""
        return self.error is not None or stop.reason() is not None

    def take(self, more: bool) -> list[tuple[Any, list[str]]]:
        """This step's micro-batches, each with the unreadable samples that were replaced in it."""
        batches, self._ahead = self._ahead, self._read() if more and not self.stopping else []
        return batches

    def _read(self) -> list[tuple[Any, list[str]]]:
        try:
            results = [result for _, result in zip(range(self._count), self._loader)]
            for _, indices, failures in results:
                if len(indices) < self._micro_batch:
                    raise mostly_unreadable(failures)
        except Exception as error:
            self.error = error
            return []
        return [(batch, failures) for batch, _, failures in results]

    @property
    def empty(self) -> bool:
        return len(self._ahead) < self._count

    def reason(self) -> str:
        """Why the ranks stop. If that is an error, it is raised where it happened, and the others wait for its end."""
        ranks = dist.all_gather((stop.reason(), self.error is not None))
        if reason := next((reason for reason, _ in ranks if reason), None):
            return reason
        if self.error is None:
            dist.synchronize()
        raise self.error or UserError("another rank could not read its data.")
