"""Contextual bandits made from two UCI tables and the wheel, and the loop that plays them.

The data folder holds ``agaricus-lepiota.data.gz`` (Mushroom, donated by J. Schlimmer: a header line, then
the class and 22 attributes a row) and ``covertype.npz`` (Covertype, by J. Blackard and Colorado State
University: ``x`` with 54 columns, and ``y`` from 0 to 6).
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Task:
    """The rounds of one run, drawn in advance so that all agents meet the same contexts and the same luck."""

    contexts: np.ndarray  # n×d
    rewards: np.ndarray  # n×C: what each action would pay
    expected: np.ndarray  # n×C: the same without the luck

    def earned(self, actions: np.ndarray) -> np.ndarray:
        return self.rewards[np.arange(len(actions)), actions]

    def regret(self, actions: np.ndarray) -> np.ndarray:
        """What each action loses, in expectation, to the best one."""
        return self.expected.max(-1) - self.expected[np.arange(len(actions)), actions]


def _file(data_dir: str | Path, name: str) -> Path:
    if not (path := Path(data_dir) / name).exists():
        raise FileNotFoundError(f"Expected {path}. Check --data-dir.")
    return path


def mushroom(data_dir: str | Path, rounds: int, seed: int) -> Task:
    """Passing (0) pays 0. Eating (1) pays 5, except that a poisonous mushroom pays −35 half of the time."""
    table = np.loadtxt(_file(data_dir, "agaricus-lepiota.data.gz"), dtype=str, delimiter=",", skiprows=1)
    one_hot = np.hstack([column[:, None] == np.unique(column) for column in table.T[1:]])
    random = np.random.default_rng(seed)
    rows = random.integers(len(table), size=rounds)
    edible = table[rows, 0] == "e"
    eating = np.where(edible | (random.random(rounds) < 0.5), 5.0, -35.0)
    rewards, expected = (np.column_stack([np.zeros(rounds), pay]) for pay in (eating, np.where(edible, 5.0, -15.0)))
    return Task(one_hot[rows].astype(float), rewards, expected)


def covertype(data_dir: str | Path, rounds: int, seed: int) -> Task:
    """Naming the right one of seven kinds of forest pays 1, and any other 0."""
    with np.load(_file(data_dir, "covertype.npz")) as arrays:
        x, y = arrays["x"].astype(float), arrays["y"].astype(int)
    # The agents standardise contexts for themselves, except the linear one.
    x[:, :10] = (x[:, :10] - x[:, :10].mean(0)) / x[:, :10].std(0)
    rows = np.random.default_rng(seed).integers(len(x), size=rounds)
    return Task(x[rows], np.eye(7)[y[rows]], np.eye(7)[y[rows]])


def wheel(data_dir: str | Path, rounds: int, seed: int) -> Task:
    """The wheel bandit of Riquelme, Tucker and Snoek, on which an agent that settles early earns little.

    Contexts are uniform in the unit disc. Action 0 pays 1.2 and the other four pay 1, except beyond a radius of 0.95,
    where each of the four pays 50 in a quadrant of its own. The noise has a deviation of 0.01.
    """
    random = np.random.default_rng(seed)
    radius, angle = np.sqrt(random.random(rounds)), 2 * np.pi * random.random(rounds)
    expected = np.tile([1.2, 1.0, 1.0, 1.0, 1.0], (rounds, 1))
    expected[radius > 0.95, 1 + (angle[radius > 0.95] // (np.pi / 2)).astype(int)] = 50.0
    contexts = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return Task(contexts, random.normal(expected, 0.01), expected)


TASKS = {"mushroom": mushroom, "covertype": covertype, "wheel": wheel}


def play(agent, task: Task, block: int = 1) -> np.ndarray:
    """Each round's action. Feedback comes after every ``block`` rounds."""
    played = []
    for start in range(0, len(task.contexts), block):
        contexts, rewards = task.contexts[start : start + block], task.rewards[start : start + block]
        actions = np.asarray(agent.select(contexts))
        played.append(actions)
        if start + block < len(task.contexts):
            agent.update(contexts, actions, rewards[np.arange(len(actions)), actions])
    return np.concatenate(played)
