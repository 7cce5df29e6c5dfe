"""One replica's side of the exchange: the updates that it sends, and those that it receives.

It does no I/O, and is told the time. It hears its own updates too, in order with the others', so
a peer's silence is measured against its own echo, and a slow store is not taken for dead peers.
Workers of one supervisor are siblings, and hear each other with or without the store.
"""

import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from laneway.cluster.budget_sync import BudgetSync
from laneway.cluster.confirmations import Confirmations
from laneway.cluster.queries import Queries
from laneway.cluster.update import ReplicaUpdate, WantUpdate
from laneway.scheduling.peers import PeerLoad, Share, own_share
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.demand import Want
from laneway.serving.tenant_budgets import TenantBudgets

HEARTBEAT_S = 0.25
EXPIRY_S = 2.0
#: After the store comes back, peers have this long to report before their share is reused.
SETTLE_S = 3.0
#: A replica that falls silent may still be serving, so it counts as unheard for this long.
MISSED_S = 60.0
# A stream's slack grows with every token, and no event reports that. So the slack of a stream that
# is near its deadline is sent often, especially if a peer has work waiting for that backend.
MIN_RETELL_S, MAX_RETELL_S = 0.025, 2.0
RETELL_SPEEDS_S = 10.0
RETELL_WANTS_S = 30.0
MAX_PEERS = 1000


@dataclass(slots=True)
class _Peer:
    heard_at: float = 0.0
    number: int = -1
    loads: dict[str, PeerLoad] = field(default_factory=dict)
    awaited: dict[str, int] = field(default_factory=dict)
    wants: list[Want] = field(default_factory=list)


class Member:
    def __init__(
        self,
        scheduler: Scheduler,
        tenant_budgets: TenantBudgets,
        assumed_replicas: int,
        on_work: Callable[[str, float], None],
        queries: Queries | None = None,
        family: str = "",
    ) -> None:
        """`family` is the prefix that a worker's name shares with its siblings' names."""
        self.name, self._family = family + secrets.token_hex(6), family
        self.confirmations = Confirmations(self.name)
        self.budget_sync = BudgetSync(scheduler, tenant_budgets)
        self.peers: dict[str, _Peer] = {}
        self._queries = queries or Queries()
        self._queries.peers = self.peers
        #: The number of replicas that limits are divided by without coordination, and otherwise 1.
        self.sharers = assumed_replicas
        self.echo_at = -math.inf
        self._untold_work: dict[str, float] = {}
        self._scheduler, self._tenant_budgets, self._on_work = scheduler, tenant_budgets, on_work
        self._joined_at = math.inf
        self._reviewed_at = -math.inf
        #: The peers that vanished without a last update, with the time of each.
        self._missed: dict[str, float] = {}
        self._owed_receipts: dict[str, int] = {}
        self._asks = self._owes_whole = False
        self._number = 0
        self._spoke_at = self._wants_at = -math.inf
        self._retell_at: dict[str, float] = {}
        self._speeds_at: dict[str, float] = {}
        self._told_turns: dict[str, set[int]] = {}
        self._told_wants: set[Want] = set()
        self._told_awaited: dict[str, int] = {}
        self._unheard_wants: list[Want] = []

    def is_sibling(self, name: str) -> bool:
        return bool(self._family) and name.startswith(self._family)

    def note_work(self, pool: str, seconds: float) -> None:
        self._on_work(pool, seconds * self._weight)
        if self.peers:
            self._untold_work[pool] = self._untold_work.get(pool, 0.0) + seconds

    def joined(self, now: float) -> None:
        self._joined_at = self.echo_at = now
        self._asks = self._owes_whole = True
        self._count_unheard()

    def cut_off(self, now: float, unix_now: float) -> None:
        """Handles the loss of the store: drops all peers but siblings, and divides the limits."""
        self.sharers, self._joined_at = max(self.sharers, len(self.peers) + 1), math.inf
        lost = [name for name in self.peers if not self.is_sibling(name)]
        wants = (want for name in lost for want in self.peers[name].wants)
        self._unheard_wants = list({*self._unheard_wants, *wants})
        for name in lost:
            self._drop(name, now, has_left=False)
        self._share_limits(now, unix_now)

    def review(self, now: float, unix_now: float) -> None:
        """Expires silent peers, and stops dividing limits once all are heard.

        Call it every second, with or without the store.
        """
        for name, peer in list(self.peers.items()):
            # Neither time has moved on if it was this process that paused.
            listened_at = self._reviewed_at if self.is_sibling(name) else self.echo_at
            if listened_at - peer.heard_at > EXPIRY_S:
                self._drop(name, now, has_left=False)
        self._reviewed_at = now
        self._missed = {
            name: at
            for name, at in self._missed.items()
            # The supervisor says when a sibling has died.
            if self.is_sibling(name) or now - max(at, self._joined_at) < MISSED_S
        }
        self._share_limits(now, unix_now)

    def next_update(
        self, now: float, unix_now: float, leaving: bool = False
    ) -> ReplicaUpdate | None:
        """Returns the update to publish, or None if there is nothing to say yet."""
        whole = self._owes_whole or leaving  # Leaving may have cut the last one short.
        replica_update = ReplicaUpdate(self.name, self._number + 1, whole, self._asks, leaving)
        due = now - self._spoke_at >= HEARTBEAT_S or whole or replica_update.asks
        self._tell_backends_and_budgets(replica_update, now, unix_now)
        self._tell_demand(replica_update, now)
        due |= self._tell_receipts(replica_update, now)
        changed = (
            self._queries.tell(replica_update)
            or replica_update.shares
            or replica_update.budgets
            or replica_update.wants
        )
        if not (due or changed or replica_update.awaited is not None):
            return None
        replica_update.work, self._untold_work = self._untold_work, {}
        self._number, self._spoke_at = replica_update.number, now
        self._asks = self._owes_whole = False
        return replica_update

    def receive(self, replica_update: ReplicaUpdate, now: float, unix_now: float) -> None:
        name = replica_update.sender
        if name == self.name:
            self.echo_at = now
            return
        if name not in self.peers and len(self.peers) >= MAX_PEERS:
            return
        # A peer that was dropped has missed updates without seeing a gap, so it needs a whole one.
        self._owes_whole |= replica_update.asks or name not in self.peers
        peer = self.peers.get(name) or self.peers.setdefault(name, _Peer())
        self._asks |= not replica_update.whole and replica_update.number != peer.number + 1
        peer.heard_at, peer.number = now, replica_update.number
        if self._missed.pop(name, None) is not None:
            self._count_unheard()
        self._receive_shares(name, peer, replica_update, now)
        for owner, update in replica_update.budgets.items():
            self.budget_sync.receive(name, owner, update, replica_update.whole, now, unix_now)
        self._receive_demand(peer, replica_update, now)
        self._queries.receive(replica_update)
        for pool, seconds in replica_update.work.items():
            self._on_work(pool, seconds * self._weight)
        if replica_update.wants_receipts:
            self._owed_receipts[name] = replica_update.number
        if replica_update.receipts is not None:
            self.confirmations.receive(name, replica_update.receipts.get(self.name, 0), now)
        if replica_update.leaving:
            self._drop(name, now, has_left=True)
        if self.sharers > 1 and (replica_update.whole or replica_update.leaving):
            self._share_limits(now, unix_now)
        self._scheduler.peers_changed(now)

    @property
    def _weight(self) -> float:
        """The number of replicas that each reachable replica stands for."""
        return max(1.0, self.sharers / (len(self.peers) + 1))

    def _share_limits(self, now: float, unix_now: float) -> None:
        if len(self.peers) + 1 >= self.sharers or now - self._joined_at > SETTLE_S:
            self.sharers, self._unheard_wants = 1, []
        for want in self._unheard_wants:
            self._scheduler.demand.keep_headroom(want, now + RETELL_WANTS_S)
        self.budget_sync.share_among(self._weight, unix_now)
        self._scheduler.share_among(self.sharers)
        self._count_unheard()

    def _count_unheard(self) -> None:
        # Without the store, a replica may have started that none here has ever heard of.
        unknown = int(self._joined_at == math.inf)
        self._queries.unheard = max(len(self._missed), self.sharers - len(self.peers) - 1, unknown)

    def _tell_receipts(self, replica_update: ReplicaUpdate, now: float) -> bool:
        """Gives receipts and asks for them, and returns whether the update must go out."""
        is_due = self.confirmations.start_round(replica_update.number, now) or bool(
            self._owed_receipts
        )
        replica_update.wants_receipts = self.confirmations.awaits_receipts
        if replica_update.whole or self._owed_receipts:
            replica_update.receipts, self._owed_receipts = self._owed_receipts, {}
        return is_due

    def _tell_backends_and_budgets(
        self, replica_update: ReplicaUpdate, now: float, unix_now: float
    ) -> None:
        scheduler, whole = self._scheduler, replica_update.whole
        changed, tenants = scheduler.take_touched(), self._tenant_budgets.take_touched()
        touched = {each.backend_name for each in changed} & scheduler.backends.keys()
        names = {each.name for each in changed}
        names.update(name for name, at in self._retell_at.items() if at <= now)
        if whole:
            self._told_turns.clear()
            scheduler.tidy_all(now)
        for name in scheduler.endpoints if whole else names:
            self._retell_at.pop(name, None)
            if (self.peers or whole) and (endpoint := scheduler.endpoints.get(name)):
                if with_speeds := whole or now - self._speeds_at.get(name, 0.0) > RETELL_SPEEDS_S:
                    self._speeds_at[name] = now
                told = None if whole else self._told_turns.get(name, ())
                share = own_share(scheduler, endpoint, now, with_speeds, told)
                replica_update.shares[name] = share
                self._told_turns[name] = set(share.running_turns)
                if share.sequences:
                    slack_s = min((slack_s for _, slack_s, _ in share.deadlines), default=math.inf)
                    is_awaited = endpoint.backend_name in scheduler.demand.awaited_by_peers
                    lasts_s = slack_s / (8 if is_awaited else 2)
                    self._retell_at[name] = now + min(MAX_RETELL_S, max(MIN_RETELL_S, lasts_s))
        if whole:
            self._speeds_at = dict.fromkeys(scheduler.endpoints, now)
            touched, tenants = set(scheduler.backends), set(self._tenant_budgets.budgets)
        replica_update.budgets = self.budget_sync.updates(touched, tenants, whole, now, unix_now)

    def _tell_demand(self, replica_update: ReplicaUpdate, now: float) -> None:
        demand = self._scheduler.demand
        own, stale = demand.own, now - self._wants_at > RETELL_WANTS_S
        if replica_update.whole or stale or own.keys() - self._told_wants:
            self._told_wants, self._wants_at = set(own), now
            replica_update.wants = _distinct(own, now)
        if replica_update.whole or demand.awaited != self._told_awaited:
            replica_update.awaited = self._told_awaited = dict(demand.awaited)

    def _receive_shares(
        self, name: str, peer: _Peer, replica_update: ReplicaUpdate, now: float
    ) -> None:
        endpoints = self._scheduler.endpoints
        for gone in (
            peer.loads.keys() - replica_update.shares.keys() if replica_update.whole else ()
        ):
            peer.loads.pop(gone).update(Share(), now)
        for key, share in replica_update.shares.items():
            endpoint, load = endpoints.get(key), peer.loads.get(key)
            if load and load.endpoint is not endpoint:  # It has been removed here, and may be back.
                peer.loads.pop(key).update(Share(), now)
            if endpoint:
                if key not in peer.loads:
                    peer.loads[key] = PeerLoad(name, endpoint, self._scheduler)
                peer.loads[key].update(share, now)
        if len(peer.loads) > len(endpoints):  # A pool's members come and go.
            for gone in peer.loads.keys() - endpoints.keys():
                peer.loads.pop(gone).update(Share(), now)

    def _receive_demand(self, peer: _Peer, replica_update: ReplicaUpdate, now: float) -> None:
        if replica_update.wants is not None:
            peer.wants = [
                Want(w.priority, w.ttft_s, w.tpot_s, frozenset(w.backends))
                for w in replica_update.wants
            ]
            for want, told in zip(peer.wants, replica_update.wants, strict=True):
                self._scheduler.demand.keep_headroom(want, now + told.lasts_s)
        if replica_update.awaited is not None:
            peer.awaited = replica_update.awaited
            self._gather_awaited()

    def _gather_awaited(self) -> None:
        self._scheduler.demand.set_awaited_by_peers(peer.awaited for peer in self.peers.values())

    def _drop(self, name: str, now: float, has_left: bool) -> None:
        if not has_left and len(self._missed) < MAX_PEERS:
            self._missed[name] = now
        for load in self.peers.pop(name).loads.values():
            load.update(Share(), now)
        self.confirmations.drop(name, now)  # While what the peer has reserved still counts.
        self.budget_sync.drop(name)
        self._gather_awaited()
        self._scheduler.peers_changed(now)


def _distinct(wants: Mapping[Want, float], now: float) -> list[WantUpdate]:
    """Names each backend once per target, though each change in a pool makes a new set of them."""
    named: dict[tuple[int, float, float | None], set[str]] = {}
    updates = []
    for want, until in sorted(wants.items(), key=lambda item: -item[1]):
        already = named.setdefault(target := want[:3], set())
        if until > now and (more := want.backends - already):
            already |= more
            updates.append(WantUpdate(*target, tuple(sorted(more)), until - now))
    return updates
