"""Hold a task back until the driver can answer its question.

A task asks by returning a `Question`. It then runs again from its start, with the keyword `answer`,
and with `found` if its worker still has that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")

Ticket = Hashable  # stands for a task, from its question to its end


class After(NamedTuple):
    """No answer yet: ask again when this task, which has had its answer, has ended."""

    ticket: Ticket


class Gate(ABC, Generic[Q, A]):
    def __init__(self) -> None:
        self._answered: dict[Ticket, Q] = {}
        self._waiting: defaultdict[Ticket, list[tuple[Ticket, Q]]] = defaultdict(list)

    @abstractmethod
    def answer(self, ticket: Ticket, question: Q) -> A | After: ...

    @abstractmethod
    def ended(self, ticket: Ticket, question: Q, outcome: Sequence[object]) -> None:
        """A task that had its answer has given its results and notes."""

    def arrive(self, ticket: Ticket, question: Q) -> Iterator[tuple[Ticket, A]]:
        """Yield the task with its answer, unless it must wait."""
        answer = self.answer(ticket, question)
        if isinstance(answer, After):
            self._waiting[answer.ticket].append((ticket, question))
        else:
            self._answered[ticket] = question
            yield ticket, answer

    def leave(self, ticket: Ticket, outcome: Sequence[object]) -> Iterator[tuple[Ticket, A]]:
        """Yield the tasks that need wait no longer, each with its answer."""
        self.ended(ticket, self._answered.pop(ticket), outcome)
        for waiter, question in self._waiting.pop(ticket, ()):
            yield from self.arrive(waiter, question)
