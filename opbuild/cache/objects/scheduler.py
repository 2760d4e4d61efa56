"""Makes one build's compiles wait for their share of the machine, which all builds with the same cache divide."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opbuild.base import settings
from opbuild.base.system import cgroups
from opbuild.cache.objects import budget
from opbuild.cache.objects.budget import Claim, Job, Room, Share
from opbuild.cache.objects.ledger import Ledger
from opbuild.cache.objects.progress import Activity
from opbuild.cache.store.layout import Store

_SPREAD_OVER_MACHINES = ("distcc", "icecc", "sccache")
_POLL, _HEARTBEAT = 0.05, 1.0  # seconds between looks at the other builds, while a job waits and while none does
_LONGEST_LOOKUP = 2  # seconds for which a job keeps its place in the queue while its stored object is looked for


def _cores() -> int:
    return min(filter(None, (len(os.sched_getaffinity(0)), cgroups.quota())))


def job_count(compiler: Sequence[str] = ()) -> int:
    """Return the most jobs to run at once. MAX_JOBS can exceed the cores only with a wrapper such as distcc."""
    cores = _cores()
    programs = " ".join([*map(os.path.realpath, compiler[:1]), settings.text("CCACHE_PREFIX")])
    wanted = settings.max_jobs() or cores
    return wanted if any(name in programs for name in _SPREAD_OVER_MACHINES) else min(wanted, cores)


class Cancelled(Exception):
    """The signal that a waiting job will not start, because another command has failed."""


@dataclass(eq=False)
class _Ticket:
    """A job's place in the queue, and later its share."""

    job: Job
    thread: int | None  # None if the job is only expected
    expires: float = math.inf
    share: Share | None = None


class Scheduler:
    """The queue of one build's jobs, longest first. With `most_jobs` above the cores, the jobs run elsewhere."""

    def __init__(self, most_jobs: int, *, keeps_going: bool = False) -> None:
        self._most_jobs, self._keeps_going, self._changed = most_jobs, keeps_going, threading.Condition()
        is_local = most_jobs <= _cores()
        self._cpus = frozenset(os.sched_getaffinity(0) if is_local else ())
        self._quotas = cgroups.quotas() if is_local else {}
        self._name, self._ceilings = os.urandom(8).hex(), dict[str, int]()
        self._tickets: list[_Ticket] = []
        self._expected: dict[str, _Ticket] = {}
        self._loans: list[Share] = []
        self._is_cancelled: dict[int, bool] = {}  # for each thread, whether its latest request was cancelled
        self._ledger: Ledger | None = None
        self._budgets: Mapping[str, float] = {}
        self._idle_since, self._is_polling = time.monotonic(), False
        self._activity = Activity()
        self._activity.watch(os.getpid())

    def share_machine(self, cache: Store, *, is_package: bool) -> None:
        """Take turns with the other builds that use this cache. The packages of one command share MAX_JOBS too."""
        with self._changed:
            self._ledger = self._ledger or Ledger(cache)
            if is_package and (most := settings.max_jobs()):
                self._ceilings = {f"MAX_JOBS={most} in session {os.getsid(0)}": most}

    def _running(self) -> list[Share]:
        return [*(ticket.share for ticket in self._tickets if ticket.share), *self._loans]

    def is_working(self) -> bool:
        """Return whether this build's compilers are busy, or are only waiting for other builds."""
        return bool(self._tickets and not self._running()) or self._activity.is_working()

    def _claim(self, waiting: Sequence[_Ticket], others: Sequence[Claim]) -> Claim:
        free, jobs, now = cgroups.free_memory_by_limit(), [ticket.job for ticket in waiting], time.monotonic()
        ceilings = {self._name: self._most_jobs, **self._ceilings}
        claim = Claim(self._cpus, self._quotas, ceilings, free, self._budgets, self._running(), jobs)
        self._budgets = budget.budgets_for(free, [claim, *others])
        is_overdue = not claim.running and now - self._idle_since > sum(job.seconds for job in jobs)
        return claim._replace(budgets=self._budgets, is_overdue=is_overdue)

    def _settle(self, most_to_borrow: int = 0, memory_for_each: float = 0) -> Share:
        """Start the jobs whose turn it is, borrow cores if asked, and publish the claim. The caller holds the lock."""
        self._tickets = [ticket for ticket in self._tickets if ticket.expires > time.monotonic()]
        waiting = [each for each in self._tickets if not (each.share or self._is_cancelled.get(each.thread or 0))]
        own = self._ledger.number if self._ledger else 0
        with self._ledger.claims() if self._ledger else contextlib.nullcontext(dict[int, Claim]()) as claims:
            claim = claims[own] = self._claim(waiting, list(claims.values()))
            numbers = sorted(claims)
            room = Room([claims[number] for number in numbers])
            for (owner, place), share in room.admit().items():
                if numbers[owner] == own and waiting[place].thread:
                    waiting[place].share = share
                    self._activity.note_a_sign()
                    self._changed.notify_all()
            if (loan := room.spare(claim, most_to_borrow, memory_for_each)).cores:
                self._loans.append(loan)
            still_waiting = [ticket.job for ticket in waiting if not ticket.share]
            running = self._running()
            claims[own] = claim._replace(
                running=running, waiting=still_waiting, is_overdue=claim.is_overdue and not running
            )
            if not (self._tickets and self.is_working()):  # a hung compiler must not hold up other builds
                del claims[own]
        if self._tickets and not self._is_polling:
            with contextlib.suppress(RuntimeError):  # the process limit was hit, which the build will report
                threading.Thread(target=self._poll, name="opbuild-scheduler", daemon=True).start()
                self._is_polling = True
        return loan

    def _poll(self) -> None:
        with self._changed:
            while self._tickets:
                self._changed.wait(_HEARTBEAT if all(ticket.share for ticket in self._tickets) else _POLL)
                self._settle()
            self._is_polling = False

    def expect(self, jobs: Mapping[str, Job]) -> None:
        """Queue these jobs for a short while before they ask, so that a shorter job does not win by asking sooner."""
        with self._changed:
            expires = time.monotonic() + _LONGEST_LOOKUP
            self._expected |= {name: _Ticket(job, None, expires) for name, job in jobs.items()}
            self._tickets += [self._expected[name] for name in jobs]
            self._idle_since = time.monotonic()
            self._settle()

    def _withdraw(self, name: str) -> bool:
        if (ticket := self._expected.pop(name, None)) not in self._tickets:
            return False
        self._tickets = [each for each in self._tickets if each is not ticket]
        return True

    def forget(self, name: str) -> None:
        """Drop an expected job that turns out to need no compile."""
        with self._changed:
            if self._withdraw(name):
                self._settle()

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Mark this thread as serving a command. If the block raises an error, cancel the other requests."""
        with self._changed:
            self._is_cancelled[thread := threading.get_ident()] = False
        try:
            yield
        except Exception:
            if not self._is_cancelled[thread]:
                self.cancel_requests()
            raise

    @contextlib.contextmanager
    def slot(self, job: Job, name: str = "", while_queued: Callable[[], None] = lambda: None) -> Iterator[int]:
        """Wait until the job may run, and yield its number of cores. `name` is the name under which it was expected.

        `while_queued` is called about once a second while this build runs nothing, because of other builds.
        """
        ticket = _Ticket(job, thread := threading.get_ident())
        try:
            with self._changed:
                self._idle_since = self._idle_since if self._tickets else time.monotonic()
                self._withdraw(name)
                self._tickets.append(ticket)
                self._settle()
                self._changed.notify_all()  # the poll must become quicker
                while not self._changed.wait_for(lambda: ticket.share or self._is_cancelled.get(thread), _HEARTBEAT):
                    if not self._is_polling:
                        self._settle()
                    if not self._running():
                        while_queued()
                if self._is_cancelled.get(thread) or not ticket.share:
                    raise Cancelled
            yield ticket.share.cores
        finally:
            with self._changed:
                self._tickets.remove(ticket)
                self._idle_since = time.monotonic()
                self._settle()

    @contextlib.contextmanager
    def idle_cores(self, most: int, memory_for_each: float) -> Iterator[int]:
        """Borrow up to `most` cores that no compile on this machine is waiting for, and yield their number."""
        with self._changed:
            loan = self._settle(most, memory_for_each)
        try:
            yield loan.cores
        finally:
            with self._changed:
                if loan.cores:
                    self._loans.remove(loan)
                    self._settle()

    def note_a_kill(self) -> None:
        """Halve the job limit. Call this within the slot of a job that was killed for lack of memory."""
        with self._changed:
            self._most_jobs = max(1, min(self._most_jobs, len(self._running()) // 2))

    def cancel_requests(self) -> None:
        """Stop the current requests from starting a compile. Later requests are served as usual."""
        if self._keeps_going:
            return
        with self._changed:
            self._is_cancelled = dict.fromkeys(self._is_cancelled, True)
            self._tickets = [ticket for ticket in self._tickets if ticket.thread]
            self._changed.notify_all()
