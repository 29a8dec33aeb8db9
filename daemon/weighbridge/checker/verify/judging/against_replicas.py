"""Compares engines that should hold the same model. Each tensor is put to a vote, so layouts may differ."""

from collections import Counter
from collections.abc import Collection, Mapping
from types import MappingProxyType

from weighbridge.checker.errors import BadInput
from weighbridge.checker.report import TARGET, Cause, Report
from weighbridge.checker.verify.judging.adapters import vote_on_adapters
from weighbridge.checker.verify.judging.against_manifest import SKIPPED
from weighbridge.checker.verify.judging.arithmetic import vote_on_arithmetic
from weighbridge.checker.verify.judging.assembly import Assembled, Assembly
from weighbridge.checker.verify.judging.builder import MAX_LOCATED, ReportBuilder
from weighbridge.checker.verify.judging.locate import Expected, find_faults, right_choice
from weighbridge.checker.verify.reference.catalogue import expert_of, family_of
from weighbridge.checker.verify.surveying.lookup import without_place
from weighbridge.checker.verify.surveying.result import Basis, Survey, finding_on

_Vote = tuple[str, tuple[int, ...], int]
"""Dtype, shape and fingerprint."""


def judge_replicas(
    engines: Mapping[str, Mapping[int, Survey]],
    *,
    allow_unmapped: bool = False,
    silent_ranks: Mapping[str, Collection[int]] = MappingProxyType({}),
) -> dict[str, Report]:
    """Returns a report for each engine. Those outside a tensor's majority fail; without a majority, all do.

    Engines that are given the very same `Survey` objects cost little more than one.
    """
    if len(engines) < 2:
        raise BadInput(f"comparing replicas takes at least two engines, and there is {len(engines)}")
    replicas: list[_Replica] = []
    firsts: dict[frozenset[tuple[int, int]], _Replica] = {}
    for name, surveys in engines.items():
        identity = frozenset((rank, id(survey)) for rank, survey in surveys.items())
        replicas.append(_Replica(name, surveys, silent_ranks.get(name, ()), firsts.get(identity)))
        firsts.setdefault(identity, replicas[-1])
    # Poison is the same on every replica, and would outvote the weights.
    sound = [replica for replica in replicas if not replica.builder.poisoned]
    distinct, agreed_bytes = [replica for replica in firsts.values() if not replica.builder.poisoned], 0
    for key in dict.fromkeys(key for replica in distinct for key in replica.held):
        if len(sound) > 1 and _is_unanimous(key, distinct):
            agreed_bytes += distinct[0].held[key].group.spec.bytes
            continue
        voters = [replica for replica in sound if replica.can_vote(key)]
        if len(voters) > 1:
            _vote(key, voters)
        elif voters:
            voters[0].leave_alone(key, everyone_answered=all(replica.builder.all_answered for replica in replicas))
    for replica in sound:
        replica.builder.report.reference_bytes_covered += agreed_bytes
    vote_on_adapters({replica.name: (replica.builder, engines[replica.name]) for replica in sound})
    known = {key: held.group.spec.bytes for replica in firsts.values() for key, held in replica.held.items()}
    for replica in replicas:
        replica.list_lacking(known)
    vote_on_arithmetic(engines, {replica.name: replica.builder.report for replica in replicas})
    return {replica.name: replica.builder.close(allow_unmapped) for replica in replicas}


class _Replica:
    def __init__(
        self, name: str, surveys: Mapping[int, Survey], silent: Collection[int], twin: "_Replica | None"
    ) -> None:
        self.name = name
        self.builder: ReportBuilder = ReportBuilder(surveys, silent)
        self.assembly: Assembly = twin.assembly if twin else Assembly(surveys)
        self.held: dict[tuple[str, str], Assembled] = (
            twin.held if twin else {(held.group.model, held.name): held for held in self.assembly.held}
        )
        self.builder.report.reference_bytes = (
            twin.builder.report.reference_bytes if twin else sum(held.group.spec.bytes for held in self.held.values())
        )

    def can_vote(self, key: tuple[str, str]) -> bool:
        """Whether this engine has the whole tensor. If not, records why."""
        held = self.held.get(key)
        if held is None:
            return False
        model, name, size = key[0], without_place(key[1]), held.group.spec.bytes
        if held.group.basis is Basis.SKIPPED or self.builder.skipped(model, name):
            self.builder.leave_out(name, SKIPPED, size, model)
        elif not held.uniform:
            self.builder.add_mixture(held, self.assembly.shards(held))
        elif held.group.basis is not Basis.FINGERPRINT:
            self.builder.leave_unmapped(name, held.group.doubt, size, model)
        elif not held.tiled:
            self.builder.add_gap(name, size, model, "some of its rows or columns")
        else:
            return True
        return False

    def leave_alone(self, key: tuple[str, str], everyone_answered: bool) -> None:
        held = self.held[key]
        model, name, size = key[0], without_place(key[1]), held.group.spec.bytes
        reasons = self.builder.report.inconclusive_reasons
        if not everyone_answered and not reasons:
            reasons.append("some tensors have no second copy, because ranks of other replicas did not answer")
        if not held.agreed:
            self.report_torn(held)
        elif model != TARGET:
            self.builder.leave_out(name, "no other replica has this model", size, model)
        elif name != key[1]:
            self.builder.leave_unmapped(name, "its form depends on the layout, which no other replica shares", size)
        else:
            self.builder.leave_unmapped(name, "no other replica reported all of it", size)

    def report_torn(self, held: Assembled) -> None:
        detail = "the copies on this engine's ranks differ from each other"
        self.builder.report.findings.append(
            finding_on(without_place(held.name), Cause.CHANGED, detail, held.group.model)
        )

    def report_odd(self, held: Assembled, vote: _Vote, rival: "_Replica", rival_vote: _Vote, whom: str) -> None:
        theirs = rival.held[held.group.model, held.name]
        named = held._replace(name=without_place(held.name))
        findings = self.builder.report.findings
        if vote[:2] != rival_vote[:2]:
            cause = Cause.DTYPE_CHANGED if vote[0] != rival_vote[0] else Cause.SHAPE_CHANGED
            detail = f"it is {vote[0]} {list(vote[1])}, and {rival_vote[0]} {list(rival_vote[1])} on {whom}"
            findings.append(finding_on(named.name, cause, detail, held.group.model))
        elif len(findings) >= MAX_LOCATED:
            findings.append(finding_on(named.name, Cause.CHANGED, f"it differs from {whom}", held.group.model))
        else:
            expected = Expected.of_shards(rival.assembly.shards(theirs)) if theirs.agreed else Expected(rival_vote[2])
            for fault in find_faults(self.assembly.shards(held), expected, tiled=True, agreed=held.agreed):
                if fault.zeroed:
                    self.builder.add_fault(named, fault, Cause.ZEROED, f"it holds zeros, unlike {whom}")
                else:
                    self.builder.add_fault(named, fault, Cause.CHANGED, f"it differs from {whom}")

    def list_lacking(self, known: Mapping[tuple[str, str], int]) -> None:
        lacking = [key for key in known if key not in self.held and key[0] == TARGET]
        if not lacking:
            return
        names = {without_place(name) for model, name in self.held if model == TARGET}
        families = set(map(family_of, names))
        for key in lacking:
            name = without_place(key[1])
            if name in names or self.builder.skipped(TARGET, name):
                continue
            names.add(name)
            if expert_of(name) is not None and family_of(name) in families:
                self.builder.add_gap(name, known[key], TARGET, "this expert")
            else:
                self.builder.leave_unmapped(name, "other replicas have it, and this one reported none", known[key])


def _is_unanimous(key: tuple[str, str], replicas: list[_Replica]) -> bool:
    """Whether all have the whole tensor, and the same."""
    votes = set()
    for replica in replicas:
        held = replica.held.get(key)
        if held is None or not (held.uniform and held.tiled and held.agreed and held.group.basis is Basis.FINGERPRINT):
            return False
        if replica.builder.skipped(key[0], without_place(key[1])):
            return False
        votes.add((held.group.spec.dtype, held.group.spec.shape, held.total))
    return len(votes) == 1


def _vote(key: tuple[str, str], voters: list[_Replica]) -> None:
    holdings = [replica.held[key] for replica in voters]
    votes = [(held.group.spec.dtype, held.group.spec.shape, held.total) for held in holdings]
    if not all(held.agreed for held in holdings):
        if _torn_alike(voters, holdings):
            for replica, held in zip(voters, holdings, strict=True):
                reason = "its ranks differ in the same way on every replica, so it may be sharded by an unknown rule"
                replica.builder.leave_unmapped(key[1], reason, held.group.spec.bytes, key[0])
            return
        # An engine with one bad copy still bears witness through its good ones.
        sound = [vote for vote, held in zip(votes, holdings, strict=True) if held.agreed]
        for at, (replica, held) in enumerate(zip(voters, holdings, strict=True)):
            if not held.agreed:
                shards = replica.assembly.shards(held)
                options = (v for v in sound if v[:2] == votes[at][:2] and right_choice(shards, v[2]))
                votes[at] = max(options, key=sound.count, default=votes[at])

    ((winner, backers),) = Counter(votes).most_common(1)
    majority = backers * 2 > len(votes)
    for replica, held, vote in zip(voters, holdings, votes, strict=True):
        replica.builder.report.reference_bytes_covered += held.group.spec.bytes
        if majority and vote == winner and held.agreed:
            continue
        rivals = [at for at, other in enumerate(votes) if (other == winner if majority else other != vote)]
        rivals = sorted((at for at in rivals if voters[at] is not replica), key=lambda at: not holdings[at].agreed)
        if not holdings[rivals[0]].agreed and not held.agreed:
            replica.report_torn(held)
            continue
        whom = f"the majority (such as {voters[rivals[0]].name})"
        whom = whom if majority else f"{voters[rivals[0]].name}; no majority says which is right"
        replica.report_odd(held, vote, voters[rivals[0]], votes[rivals[0]], whom)


def _torn_alike(voters: list[_Replica], holdings: list[Assembled]) -> bool:
    patterns = {
        frozenset((shard.rank, shard.group.place, shard.sum) for shard in replica.assembly.shards(held))
        for replica, held in zip(voters, holdings, strict=True)
    }
    return len(patterns) == 1
