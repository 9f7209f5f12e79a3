"""Searches that propose a population of subsets each round, until their budget is spent.

They compare scores by rank, or against the spread of scores, so a criterion's units do not matter.
"""

from collections.abc import Generator
from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.params import Count, doc
from dimpipe.selection.search.trials import Extent, Search, Trials, best_first

Rounds = Generator[Array, Array, None]
"""Yields masks, subsets x columns, and is sent their scores."""

Population = Annotated[Count, Field(ge=4, le=10_000)]
Rate = Annotated[float, Field(gt=0, le=1)]

# A search that proposes nothing new for this long has seen all that it can reach.
_IDLE_ROUNDS = 50
# The share of a round that later rounds learn from.
_ELITE = 0.2


class SubsetSpace:
    """The subsets of the allowed sizes, as boolean masks, with ways to draw and change them."""

    def __init__(self, trials: Trials, random: np.random.Generator) -> None:
        self.trials, self.random, self.width = trials, random, trials.width
        self.smallest, self.largest = trials.smallest, trials.largest

    @property
    def progress(self) -> float:
        return len(self.trials) / (self.trials.rule.evaluations or np.inf)

    def sizes(self, count: int) -> Array:
        """Random sizes, log-uniform since small subsets are the ones worth having."""
        logs = self.random.uniform(np.log(self.smallest + 1), np.log(self.largest + 2), count)
        return self.allowed(np.exp(logs).astype(int) - 1)

    def allowed(self, sizes: Array) -> Array:
        return np.clip(sizes, self.smallest, self.largest)

    def near(self, sizes: Array) -> Array:
        return self.allowed(sizes + self.random.integers(-1, 2, len(sizes)))

    def draw(self, sizes: Array, weights: Array | float = 1.0) -> Array:
        """Masks of these sizes, with columns drawn in proportion to the weights (Gumbel top-k)."""
        return self.top(np.log(weights) + self.random.gumbel(size=(len(sizes), self.width)), sizes)

    def top(self, keys: Array, sizes: Array) -> Array:
        return np.argsort(np.argsort(-keys, axis=1), axis=1) < sizes[:, None]

    def repaired(self, masks: Array) -> Array:
        """The masks, with columns added or dropped at random until each size is allowed."""
        return self.top(masks + self.random.random(masks.shape), self.allowed(masks.sum(axis=1)))

    def stepped(self, masks: Array) -> Array:
        """A random neighbour of each mask: one column is swapped, added or dropped."""
        keys, each = masks + self.random.random(masks.shape), np.arange(len(masks))
        leaving, joining = keys.argmax(axis=1), keys.argmin(axis=1)
        change = self.near(masks.sum(axis=1)) - masks.sum(axis=1)
        moved = masks.copy()
        moved[each[change <= 0], leaving[change <= 0]] = False
        moved[each[change >= 0], joining[change >= 0]] = True
        return self.repaired(moved)


def _order(masks: Array, scores: Array) -> Array:
    """The masks' positions, best first. Of equals, the smaller subset comes first."""
    by_size = np.argsort(masks.sum(axis=1), kind="stable")
    return by_size[best_first(scores[by_size])]


def _fittest(masks: Array, scores: Array, count: int) -> tuple[Array, Array]:
    """The best distinct subsets, best first."""
    distinct = {masks[place].tobytes(): place for place in _order(masks, scores)}
    kept = list(distinct.values())[:count]
    return masks[kept], scores[kept]


class _Stochastic(Search):
    default_max_evaluations = 2000

    def rounds(self, space: SubsetSpace) -> Rounds:
        raise NotImplementedError

    def run(self, trials: Trials, random: np.random.Generator) -> None:
        rounds = self.rounds(SubsetSpace(trials, random))
        masks, idle = next(rounds), 0
        while idle < _IDLE_ROUNDS:
            before = len(trials)
            scores = trials.score(np.flatnonzero(mask).tolist() for mask in masks)
            idle = 0 if len(trials) > before else idle + 1
            trials.end_round(scores.max())
            masks = rounds.send(scores)

    def extent(self, trials: Trials) -> Extent:
        return Extent(trials.rule.evaluations or 0, trials.largest)


class Random(_Stochastic, title="random"):
    """Subsets drawn at random."""

    adaptive: Annotated[
        bool, doc("Move each column's chance of inclusion towards the best subsets of each round.")
    ] = False
    batch_size: Annotated[Population, doc("Subsets in a round.")] = 50

    def rounds(self, space: SubsetSpace) -> Rounds:
        sizes = space.sizes(self.batch_size)
        proba = np.full(space.width, max(sizes.mean(), 1) / (space.width + 1))
        while True:
            masks = space.draw(sizes, proba / (1 - proba))
            scores = yield masks
            sizes = space.sizes(self.batch_size)
            if self.adaptive:
                elite, _ = _fittest(masks, scores, max(round(_ELITE * len(masks)), 1))
                proba += 0.3 * (elite.mean(axis=0) - proba)
                proba = np.clip(proba, 1 / (space.width + 2), 0.9)
                sizes = space.near(space.random.choice(elite.sum(axis=1), self.batch_size))

    def describe(self) -> str:
        return f"adaptive {self.name}" if self.adaptive else self.name


class Genetic(_Stochastic, title="genetic"):
    """Tournaments, uniform crossover and mutation; the best distinct subsets survive."""

    population: Annotated[Population, doc("Subsets in a generation.")] = 40
    mutation: Annotated[Rate, doc("The chance that a child has a column changed.")] = 0.6

    def rounds(self, space: SubsetSpace) -> Rounds:
        random, count = space.random, self.population
        masks = space.draw(space.sizes(count))
        masks, scores = _fittest(masks, (yield masks), count)
        while True:
            # The population is in order, so the lower of two numbers wins a tournament.
            mothers, fathers = masks[random.integers(len(masks), size=(2, 2, count)).min(axis=0)]
            keys = mothers * 1.0 + fathers + random.random(mothers.shape)
            sizes = np.where(random.random(mothers.shape) < 0.5, mothers, fathers).sum(axis=1)
            children = space.top(keys, space.allowed(sizes))
            mutated = random.random((count, 1)) < self.mutation
            children = np.where(mutated, space.stepped(children), children)
            scores = np.concatenate([scores, (yield children)])
            masks, scores = _fittest(np.vstack([masks, children]), scores, count)


class AntColony(_Stochastic, title="ant_colony"):
    """Ants pick columns by their pheromone, which the best subsets lay, between fixed limits."""

    n_ants: Annotated[Population, doc("Subsets in a round.")] = 30
    evaporation: Annotated[Rate, doc("The share of the pheromone that each round renews.")] = 0.25

    def rounds(self, space: SubsetSpace) -> Rounds:
        pheromone, sizes = np.ones(space.width), space.sizes(self.n_ants)
        elite, elite_scores = np.zeros((0, space.width), bool), np.zeros(0)
        while True:
            masks = space.draw(sizes, pheromone)
            scores = np.concatenate([elite_scores, (yield masks)])
            count = max(round(_ELITE * self.n_ants), 1)
            elite, elite_scores = _fittest(np.vstack([elite, masks]), scores, count)
            laid = np.average(elite, axis=0, weights=np.arange(len(elite), 0, -1))
            pheromone += self.evaporation * (laid - pheromone)
            pheromone = np.maximum(pheromone, 1 / space.width)
            sizes = space.near(space.random.choice(elite.sum(axis=1), self.n_ants))


class ParticleSwarm(_Stochastic, title="particle_swarm"):
    """Binary particles, each pulled towards its own best subset and the swarm's."""

    n_particles: Annotated[Population, doc("Subsets in a round.")] = 30
    inertia: Annotated[Rate, doc("The share of its velocity that a particle keeps.")] = 0.95

    def rounds(self, space: SubsetSpace) -> Rounds:
        random, masks = space.random, space.draw(space.sizes(self.n_particles))
        own, own_scores = masks, (yield masks)
        # Velocities are log odds. At the limit, about one stray column still joins each subset.
        velocity, limit = np.zeros(masks.shape), np.log(space.width + 1) / 2 + 0.5
        while True:
            leader, here = own[_order(own, own_scores)[0]], masks.astype(float)
            pulls = 2 * random.random((2, *masks.shape))
            velocity = (
                self.inertia * velocity + pulls[0] * (own - here) + pulls[1] * (leader - here)
            )
            velocity = np.clip(velocity, -limit, limit)
            guides = np.where(random.random(len(own)) < 0.5, own.sum(axis=1), leader.sum())
            masks = space.draw(space.near(guides), np.exp(1.5 * velocity))
            scores = yield masks
            better = scores > own_scores
            own, own_scores = np.where(better[:, None], masks, own), np.maximum(scores, own_scores)


class Annealing(_Stochastic, title="annealing"):
    """Parallel chains that change a column at a time, and accept a loss less as they cool."""

    n_chains: Annotated[Count, Field(le=10_000), doc("Chains, which are scored together.")] = 4

    def rounds(self, space: SubsetSpace) -> Rounds:
        # The chains start from the best of a first draw, whose spread sets the temperature.
        masks = space.draw(space.sizes(5 * self.n_chains))
        drawn = yield masks
        masks, scores = _fittest(masks, drawn, self.n_chains)
        while True:
            temperature = 0.3 * drawn.std() * 0.01**space.progress
            moved = space.stepped(masks)
            proposed = yield moved
            accepted = proposed >= scores - temperature * space.random.exponential(size=len(masks))
            masks = np.where(accepted[:, None], moved, masks)
            scores = np.where(accepted, proposed, scores)
