"""Gangs get all their places or none."""

from collections import Counter
from dataclasses import replace

from ebbtide.model import words
from ebbtide.model.demand import Gang, Layout, Waiting
from ebbtide.model.node import JOINING, Phase
from ebbtide.model.state import Wait
from ebbtide.policy.claims import Claims
from ebbtide.policy.packing import pack
from ebbtide.policy.rooms import Backlog, Jobs
from ebbtide.policy.waits import HAS_ROOM, STARTING, why_not_bought

# While the provider cannot complete a gang, its nodes are held for this long, then let go for as long, in turns.
HOLD_S = 600.0


def members(gang: Gang) -> Jobs:
    jobs: Jobs = Counter()
    for shape, count in [(gang.whole, 1)] if gang.layout is Layout.PACKED else gang.members:
        jobs[shape] += count
    return jobs


def serve_gang(claims: Claims, gang: Gang, short_since: dict[str, float]) -> Wait:
    """`short_since` gets the gang's id if the provider is keeping it short of nodes."""
    draft, one_each = claims.draft, gang.layout is Layout.SPREAD
    group, reason = Waiting(gang.whole, 1, gang.since), f"gang {gang.id} waits for it"
    backlog, basket = Backlog(members(gang)), claims.basket.copy()

    def eligible(names: list[str]) -> list[str]:
        return [name for name in names if name not in gang.apart_from]

    seating = claims.seat(backlog, eligible(claims.open_now()), one_each=one_each)
    coming = claims.seat_as_bought(backlog, eligible(claims.in_phase(*JOINING)), one_each=one_each)
    seating |= coming | claims.seat(backlog, eligible(claims.in_phase(Phase.CORDONED)), one_each=one_each)

    holding = True
    if (since := draft.state.gangs_short_since.get(gang.id)) is not None and backlog:
        short_since[gang.id], turns = since, (draft.now - since) // HOLD_S
        holding = turns % 2 == 0
        draft.wake(since + (turns + 1) * HOLD_S)
    if not holding:
        pause = words.duration(HOLD_S)
        return Wait(group, f"it could not get all its nodes in {pause}, and is tried again after as long", stuck=True)

    bought = basket.top_up(backlog, one_each=one_each)
    missing = Counter(backlog.jobs)
    bought += basket.buy(backlog, f"gang {gang.id} needs it", one_each=one_each)
    if not backlog:
        claims.claim(seating, reason)
        claims.basket = basket
        if since is not None and coming:
            short_since[gang.id] = since
        return Wait(group, STARTING if bought or coming else HAS_ROOM)

    offerings = claims.basket.cheapest_first
    were_all_in_stock = pack(missing, offerings, caps=claims.basket.allowance.caps(offerings), one_each=one_each)
    only_stock = sum(count * load.total() for _, count, load in were_all_in_stock.loads) == missing.total()
    if only_stock:
        short_since.setdefault(gang.id, draft.now)
        claims.claim(seating, f"it is held for gang {gang.id}, whose other nodes are not to be had yet")
    wait = why_not_bought(Waiting(next(iter(backlog.jobs)), 1, gang.since), basket, draft.now)
    shut_out_since = None if only_stock else wait.shut_out_since
    return replace(
        wait, jobs=group, reason=f"it needs all its places at once, but {wait.reason}", shut_out_since=shut_out_since
    )
