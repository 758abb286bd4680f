"""Open the models that a user names, in a store or in a source."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorferry import formats
from tensorferry.errors import DamagedError, MissingError, OutsideError, UsageError
from tensorferry.files import FileInfo
from tensorferry.model import PLAIN, Model
from tensorferry.source import Source
from tensorferry.storage import Storage
from tensorferry.store.audit import Audit
from tensorferry.store.history import split_name
from tensorferry.store.models import Models
from tensorferry.store.record.commits import Commit
from tensorferry.store.root import is_store
from tensorferry_jobs.inputs.selection import Globs, TypeRules, nearest, no_such_model


def stored_commit(store: Models, name: str) -> Commit:
    if (commit := store.commit_of(name.removeprefix("./"))) is None:
        raise no_such_revision(name, store.history) or no_such_model(Audit(store), name)
    return commit


def no_such_revision(name: str, history_of: Callable[[str], list[Commit]]) -> UsageError | None:
    """The error for a name@revision that a store lacks, if it does have the model."""
    model, only = split_name(name, lambda _: False)
    if only and (history := history_of(model)):
        numbers = ", ".join(str(each.number) for each in reversed(history))
        return UsageError(f"{model} has no revision {only}; its revisions are {numbers}")
    return None


def stored_matching(store: Models, pattern: str | None) -> list[Commit]:
    """The current revisions in a folder, or whose names match a glob. None stands for all."""
    commits = list(store.currents())
    if pattern is None:
        return commits
    names, globs = [store.name_of(each) for each in commits], Globs(pattern)
    globs.prefer_names(lambda folder: any(name.startswith(f"{folder}/") for name in names))
    matching = [commit for commit, name in zip(commits, names, strict=True) if name in globs]
    return matching or [stored_commit(store, pattern)]


def located(source: Source, name: str, rules: TypeRules) -> Model:
    try:
        file = source.storage.open(name.removeprefix("./"))
    except OutsideError as error:
        raise UsageError(str(error)) from None
    except MissingError as error:
        hint = nearest(name, (entry.name for entry in source.scan()))
        raise UsageError(f"{error}; {hint}" if hint else str(error)) from None
    return formats.locate_whole(file, source.storage, rules.of(name))


def located_matching(source: Source, pattern: str | None, rules: TypeRules) -> Iterator[Model]:
    """The models of a source that match. None stands for all."""
    globs, has_matched = Globs(pattern or "*"), False
    globs.prefer_names(source.has)
    for entry in source.scan():
        if isinstance(entry, FileInfo) and entry.name in globs:
            has_matched = True
            if (model := located(source, entry.name, rules)).format != PLAIN:
                yield model
    if pattern and not has_matched:
        yield located(source, pattern, rules)


def sound_model(root: Storage, name: str) -> Model:
    """One model of a store or a source. Raises DamagedError if it has no trustworthy tensors."""
    source = Source.at(root)
    if source.only is None and is_store(root):
        store = Models.open(root)
        model = store.model_of(store.revision(stored_commit(store, name)))
    else:
        model = located(source, name, TypeRules(None))
    if model.damage:
        raise DamagedError(f"{name}: {model.damage}")
    return model
