"""What lets the real jobs run in the explorer, and what must hold of the worlds that they make."""

import io
import json
import pickle
import re
import secrets
import sys
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import cache, partial

from safetensors.numpy import save

import tensorferry_jobs as jobs
from tensorferry import threads
from tensorferry.store import clock, collect, families, ledger, origin, sketch, sweep, writer
from tensorferry.store.audit import Audit
from tensorferry.store.objects import digest
from tensorferry.store.record import copy
from tensorferry.store.record.commits import Commit, RevisionId
from tensorferry.store.record.manifest import Manifest
from tensorferry.store.root import Store
from tensorferry_jobs.engine.tasks import Question, Split, guarded, resume
from tensorferry_jobs.report.results import Result
from tensorferry_jobs.run import run
from tests.jobs.compact.explorer import CLOCK, DAY, Job, Memory, ViolationError
from tests.jobs.compact.models import noise

LONGEST_STALL_DAYS = 4
PAST_THE_GRACE = 7.1  # days

SHARED, SECRET = noise(1, 4096), noise(2, 4096)  # only the model "a" ever has the second
DELTAS = False  # if set, the model "b" does not borrow from "a", but has a delta over its secret


class _InTurn:
    """Stands in for a pool of threads."""

    map = staticmethod(map)

    def __init__(self, _):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


class _Postponed(BaseException):
    """Ends a run at its first split, whose tasks a test then runs as it likes."""


class _Engine:
    """Stands in for Dask: it runs each task to its end, one after another."""

    gate = None

    def __init__(self, *_, **__):
        pass

    def close(self):
        pass

    def uncount(self, size):
        pass

    def run(self, plan):
        for step in list(plan):
            yield from [step] if isinstance(step, Result) else self._outcome(step)

    def _outcome(self, task):
        outcome = attempt(task.call, *task.results)
        if isinstance(outcome, Question):
            ((_, answer),) = self.gate.arrive(task, outcome.subject)
            outcome = attempt(partial(resume, task.call, answer, outcome.token), *task.results)
            if isinstance(outcome, Split):
                raise _Postponed(outcome)
            assert not list(self.gate.leave(task, outcome))
        return outcome


def attempt(call, *results):
    with guarded(*results):
        return call(*results)
    if bugs := [each.error for each in results if each.error.startswith("unexpected")]:
        raise ViolationError(bugs[0])
    return results


class _Stopped(datetime):
    @classmethod
    def now(cls, zone):
        return datetime.fromtimestamp(4e9, zone)


def _audit_as_a_function(init):
    def look(root, layout, only, thorough):
        init(audit := object.__new__(Audit), Store(Memory(root), layout), only, thorough=thorough)
        # From here on, it only matters whether the ledger has any batch.
        audit.ledger.known = {"some"} if audit.ledger.exists else set()
        pickler = pickle.Pickler(state := io.BytesIO())
        pickler.fast = True  # so that equal values give equal bytes
        pickler.dump(vars(audit))
        return state.getvalue()

    @cache
    def function(*arguments):
        return Job("audit", partial(look, *arguments))

    def call(self, store, only=None, *, thorough=False):
        root = store.storage.url.removeprefix("memory://")
        state = Job.running.ask("function", function(root, store.layout, only, thorough))
        vars(self).update(pickle.loads(state))

    return call


def install(patch):
    """Replace the storage, the clock, chance and concurrency. Let small models borrow."""
    modules = {
        name: sys.modules[getattr(jobs, name).__module__]
        for name in ("migrate", "prune", "forget", "copy", "repair")
    }
    for module in modules.values():
        patch.setattr(module, "connect", lambda root, *_, **__: Memory(root))
    patch.setattr(run.Run, "keep_apart", lambda *_: None)
    patch.setattr(run, "Engine", _Engine)
    patch.setattr(threads, "ThreadPoolExecutor", _InTurn)
    patch.setattr(secrets, "token_hex", lambda size: Job.running.token_hex(size))
    patch.setattr(clock, "now", lambda: datetime.fromtimestamp(Job.running.ask(*CLOCK), UTC))
    patch.setattr(ledger, "datetime", _Stopped)  # no rule of format 2 counts from its times
    patch.setattr(Audit, "__init__", _audit_as_a_function(Audit.__init__))
    patch.setattr(origin, "datetime", _Stopped)  # no file changes while it is being stored
    patch.setattr(collect, "tidy", lambda *_: None)
    for module in (sketch, families, sweep, writer, modules["migrate"]):
        patch.setattr(module, "SKETCHED_ABOVE", 0)


def job(name, *arguments, label="", **options):
    def call():
        try:
            report = getattr(jobs, name)(*arguments, **options)
        except _Postponed as postponed:
            return postponed.args[0]
        return [(each.status, *each.warnings) for each in report]

    return Job(f"{name} {' '.join(arguments)} {label}".strip(), call, sees_times=name == "prune")


def with_file(world, name, *arrays):
    """Each model has a source of its own, named as the model is."""
    if DELTAS and name == "b":
        arrays = [SECRET ^ 1 if each is SHARED else each for each in arrays]
    data = save({f"t{n}": array for n, array in enumerate(arrays)})
    return world.after(("put", f"{name}/{name}", data))


def having(world, *done):
    """Run jobs that must succeed, an hour apart."""
    for each in done:
        world, outcome = each.alone(world.after(("wait", 1 / 24)))
        assert not any(status == "failed" for status, *_ in outcome or ()), outcome
    return world


def stored(world, name, *arrays, store="store"):
    migrate = job("migrate", name, store, compact=True, deltas=DELTAS, label=str(world.now))
    return having(with_file(world, name, *arrays), migrate)


def within_the_stall(step, world):
    """The one assumption: a record is written at most so long after a look at the clock."""
    is_commit = step.call[0] == "put" and step.call[1].startswith("store/commits/")
    return not is_commit or world.now - step.looked <= LONGEST_STALL_DAYS * DAY


@cache
def _named(record):
    homes = Manifest.decode(record).homes
    return {(f"store/{each.key}", each.digest) for home in homes for each in home.objects}


@cache
def _entries(batch):
    found = json.loads(batch)
    return [{RevisionId.parse(each) for each in found[kind]} for kind in ("committed", "retired")]


_digest = cache(digest)


def below(world, folder):
    start = f"store/{folder}/"
    return {name: data for name, (data, _) in world.objects.items() if name.startswith(start)}


def ledger_of(world):
    """The ids that were committed, and those that were retired."""
    batches = [_entries(each) for each in below(world, "ledger").values()]
    return set().union(*(c for c, _ in batches)), set().union(*(r for _, r in batches))


def whole(revision):
    return revision._replace(edition="")


def live(world):
    """The revisions that have a record which is not retired."""
    _, retired = ledger_of(world)
    ids = (Commit.parse(name.removeprefix("store/")).id for name in below(world, "commits"))
    return {whole(each) for each in ids if not retired & {each, whole(each)}}


def _check_objects(world, name, record):
    for key, expected in _named(record):
        if key not in world.objects or _digest(world.objects[key][0]) != expected:
            raise ViolationError(f"{name} names a missing object, {key}")


class Invariants:
    """What must hold after every step. Each world is also one in which every job has crashed."""

    _MOST_PRUNES = 3

    def __init__(self, start, may_go):
        self._may_go, self._pruned = may_go, set()
        self._prunes = [job("prune", "store", label=f"final {n}") for n in range(self._MOST_PRUNES)]
        # The records that are lost from the start, as their copies have them.
        self._lost = {
            whole(each): Job("copy", partial(copy.read, Memory("store"), each)).alone(start)[1][1]
            for each in ledger_of(start)[0]
            if whole(each) not in live(start) | ledger_of(start)[1]
        }

    def check(self, world):
        self._check_nothing_is_missing(world)
        committed, retired = ledger_of(world)
        revisions = {
            whole(each) for each in (*committed, *retired, *live(world)) if each.key == "a"
        }
        if revisions and revisions <= retired:
            self._check_forgotten(world)

    def _check_nothing_is_missing(self, world):
        # Even a retired record counts while it is in `commits/`, since `cat` would read it.
        for name, record in below(world, "commits").items():
            _check_objects(world, name, record)
        for each in {whole(each) for each in ledger_of(world)[0]} - live(world):
            if str(each).startswith(self._may_go):
                continue
            if each not in self._lost:
                raise ViolationError(f"{each} is gone")
            _check_objects(world, f"the lost record of {each}", self._lost[each])

    def _check_forgotten(self, world):
        """Past the grace, prunes come to report that nothing of "a" is left, and that is true."""
        if self._lost.keys() - live(world) - ledger_of(world)[1]:
            return  # no sweep runs before a `repair`
        for number, prune in enumerate(self._prunes):
            # Once the grace has passed, it no longer matters when an object was written.
            aged = {name: (data, 1) for name, (data, _) in world.objects.items()}
            world = world.with_(aged, 2e9 + number * PAST_THE_GRACE * DAY)
            if world in self._pruned:
                return
            self._pruned.add(world)
            world, outcome = prune.alone(world)
            self._check_nothing_is_missing(world)
            if not re.search("failed|still have bytes|nothing is swept", str(outcome)):
                break
        else:
            raise ViolationError(f"prune never ends its work: {outcome}")
        for name, (data, _) in world.objects.items():
            if name.startswith("store/") and SECRET[2000:2032].tobytes() in data:
                raise ViolationError(f"{name} has bytes of the forgotten model")
