"""Runs systems in turn, and prints their figures side by side as Markdown."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Target(NamedTuple):
    relation: str  # "at least", "at most" or "under"
    bound: float

    def verdict(self, value: float, form: str = "g") -> str:
        met = {"at least": value >= self.bound, "at most": value <= self.bound, "under": value < self.bound}
        return f"{self.relation} {self.bound:{form}}: {'met' if met[self.relation] else '**missed**'}"


def parser_for(description: str, repeats: int, words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=repeats, help="launches of each system (%(default)s)")
    parser.add_argument("--only", choices=words, help="leave out the others")
    return parser


def in_turn(systems: Sequence[str], repeats: int, trial: Callable[[str], T]) -> dict[str, list[T]]:
    """Every other round runs backwards, so that a drift in the machine's speed favours nobody."""
    results: dict[str, list[T]] = {system: [] for system in systems}
    for index in range(repeats):
        for system in reversed(systems) if index % 2 else systems:
            results[system].append(trial(system))
    return results


def spread(values: Sequence[float], form: str) -> str:
    """The median, and the range."""
    extremes = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{form}}{extremes}"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / (statistics.median(theirs) or float("nan"))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def print_comparison(title: str, figures: dict[str, list[float]], form: str, targets: dict[str, Target]) -> None:
    """A target bounds ddpjob's median over that of the peer that it is given for."""
    print_head("System", title, "ddpjob ÷ this", "Target")
    for system, values in figures.items():
        share = ratio(figures["ddpjob"], values)
        verdict = targets[system].verdict(share) if system in targets else ""
        print_row(system, spread(values, form), "" if system == "ddpjob" else f"{share:.3f}", verdict)
