"""What ties a `Bus` to its run in this process: a session of its own, or an invitation to open one."""

import threading
from functools import partial
from os import register_at_fork
from pathlib import Path

from busylog.capture.producer import DISABLED, GetProducer, Producer, unconnected
from busylog.errors import BusylogError
from busylog.guests import invitations
from busylog.guests.invitations import Invitation
from busylog.guests.tidying import tidy_up
from busylog.guests.visiting import guest_named
from busylog.journal.format import UNREADABLE
from busylog.reduce.futures import Futures
from busylog.reduce.ranks.identity import Ranks
from busylog.runtime import endings
from busylog.runtime.replay import update_files_apart
from busylog.runtime.roles import Role
from busylog.runtime.session import Session

_accepting = threading.RLock()
register_at_fork(after_in_child=_accepting._at_fork_reinit)  # type: ignore[attr-defined]


class Connection:
    """A connection with neither a session nor an invitation belongs to a disabled bus."""

    def __init__(self, bus: object, invitation: Invitation | None = None) -> None:
        self.invitation, self._bus = invitation, bus
        self.is_inherited = False
        """True once it has accepted an invitation, and so logs as a guest for a child or an unpickled bus."""
        self._session: Session | None = None
        trainer = DISABLED if invitation is None else unconnected("invited")
        self.producer: GetProducer = lambda: trainer
        if invitation:
            trainer.attach = self._accept

    @property
    def session(self) -> Session | None:
        """None in a forked child, until the child has attached as a guest."""
        return self._session if self._session and self._session.state != "forked" else None

    def futures(self) -> Futures | None:
        return session.loop.dispatcher.reducer.futures if (session := self.session) else None

    def open(
        self, folder: Path | None, ranks: Ranks, max_bytes: int, role: Role, terms: Invitation
    ) -> Session:
        """Opens the session, and issues `terms` as its invitation, with its ids and journal filled in."""
        trainer = self._session.trainer if self._session else None
        if trainer:  # Its trackers and timers go on working.
            trainer.steps = {}
            trainer.peaks.clear()
            trainer.last_steps.clear()
        self.is_inherited = False
        session = self._open(folder, ranks, max_bytes, role, trainer)
        loop, writer = session.loop, session.loop.journal.writer
        journal, run_id = str(writer.path) if writer else None, loop.run_id if session.run_dir else None
        self.invitation = terms._replace(session=loop.session, journal=journal, run_id=run_id)
        invitations.issue(self.invitation)
        session.on_stop = partial(invitations.withdraw, loop.session)
        return session

    def _open(
        self, folder: Path | None, ranks: Ranks, max_bytes: int, role: Role, trainer: Producer | None
    ) -> Session:
        self._session = session = Session(
            folder, ranks, max_bytes, role, trainer, tidy_up, update_files_apart
        )
        self.producer = session.producer.get
        endings.add(session, self._bus, on_os_exit=self.is_inherited)
        session.trainer.attach, session.trainer.state = self._accept, "open"
        return session

    def _accept(self) -> None:
        """Opens a guest's session, at the first event of a process that has a copy of the bus."""
        with _accepting:
            if (trainer := self.producer()).state != "invited" or (invitation := self.invitation) is None:
                return
            self.is_inherited = True
            try:
                folder, guest = (
                    invitations.folder_for(invitation),
                    guest_named(invitations.own_name(invitation)),
                )
                self._open(folder, Ranks(), invitation.max_bytes, guest, trainer)
            except (OSError, BusylogError, RuntimeError, *UNREADABLE) as error:
                trainer.state = "disabled"
                invitations.warn_of_refusal(str(error))
