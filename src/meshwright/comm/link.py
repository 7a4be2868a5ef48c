"""The queue of CPU tensors from one rank to another, at either end.

Whoever is free moves the next message: the poster if that cannot block, else the caller of `wait`,
else a thread of the link's own. So posted messages advance whatever the rank does meanwhile.
"""

import threading
import time
from collections import deque

from torch import Tensor

from meshwright.comm.carriers import Carrier, connect
from meshwright.comm.session import Session
from meshwright.comm.work import DONE, Work

# A receive is usually waited for at once, and handing it between threads would only delay it.
RECEIVE_DELAY_SECONDS = 1e-3


class Link:
    def __init__(self, session: Session, source: int, target: int) -> None:
        self._session = session
        self._pair = source, target
        self._name = f"from rank {source} to rank {target}"
        self._sending = session.rank == source
        self._carrier: Carrier | None = None
        self._queue: deque[Tensor] = deque()
        self._finished = 0
        self._busy = False  # Some thread is moving the head of the queue.
        self._error: BaseException | None = None
        self._changed = threading.Condition(threading.Lock())
        self._posted = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="meshwright link", daemon=True)
        self._thread.start()
        session.on_exit(self._close)

    def post(self, tensor: Tensor) -> Work:
        monitor = self._session.monitor
        wait = monitor.begin("a send" if self._sending else "a receive", self._name, self._pair)
        if not self._queue and self._error is None and monitor.during(wait, self._try_now, tensor):
            return DONE
        self._queue.append(tensor)
        self._posted.set()
        return Work(lambda: monitor.during(wait, self._advance, wait.number, True))

    def _try_now(self, tensor: Tensor) -> bool:
        if self._carrier is None or not self._carrier.is_ready(tensor.nbytes):
            return False
        number = self._finished + 1
        self._queue.append(tensor)
        self._advance(number, True)
        return True

    def _advance(self, number: int, urgent: bool) -> None:
        """Return when the first `number` messages are through."""
        while True:
            with self._changed:
                while self._busy and self._finished < number:
                    self._changed.wait()
                if self._finished >= number:
                    return
                if self._error is not None:
                    raise self._error
                self._busy = True
            try:
                self._carrier = self._carrier or connect(self._session, self._name, self._pair)
                self._carrier.carry(self._queue[0], urgent)
            except BaseException as error:
                self._error = error  # Part of a message is lost, so the link is of no more use.
            with self._changed:
                if self._error is None:
                    self._finished += 1
                    self._queue.popleft()
                self._busy = False
                self._changed.notify_all()

    def _run(self) -> None:
        while not self._closing:
            self._posted.wait()
            if not self._sending:
                time.sleep(RECEIVE_DELAY_SECONDS)
            self._posted.clear()
            with self._changed:
                number = self._finished + len(self._queue)
            try:
                self._advance(number, urgent=False)
            except BaseException:
                return  # `wait` raises it.

    def _close(self) -> None:
        """Deliver what was sent and never waited for, unless nobody is left to receive it."""
        monitor = self._session.monitor
        while self._sending and self._queue and self._error is None and monitor.failure is None:
            if monitor.has_left(self._pair[1], self._name, self._finished + 1):
                break
            time.sleep(0.01)
        self._closing = True
        self._posted.set()
        if not self._queue:
            self._thread.join()
        elif self._carrier is not None:
            self._carrier.interrupt()
            self._thread.join(0.2)
        self._carrier = None
