"""Estimate the constants of the theorems in `theory` by finite differences."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import require_count
from tiderl._jit.random_streams import create_generator
from tiderl.core.exact import mdp
from tiderl.core.learner import DEFAULT_EXPLORATION
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.best_response import best_response, require_visible
from tiderl.performative.quadratic.problem import extract_policy
from tiderl.performative.regularization import compute_world_regularization
from tiderl.performative.theory import Sensitivity
from tiderl.performative.world import World, compute_reward_scales


def estimate_sensitivity(
    world: World, regularization: float | None = None, *, probes: int = 20, seed: int = 0
) -> Sensitivity:
    """Return lower bounds on the constants in Assumptions 1 and 3 and Definition 2: the largest probed ratios.

    The overlap is over the policies that retraining deploys with the default exploration. Over all policies it is
    infinite.
    """
    model = world.model
    random = create_generator(seed)
    require_visible(model, "the theory")
    require_count("probes", probes)
    if regularization is None:
        regularization = compute_world_regularization(world)
    memory = Memory.latest(model)
    mdp_view = model.mdp
    ratios = np.zeros((3, 2))
    reward_scale = compute_reward_scales(model).min()
    min_perturbations = 1e-9 * np.array([1, 1, reward_scale])
    largest_step = 0.0
    overlap = 0.0
    current = model
    retrained_model = model
    deployed = TablePolicy(extract_policy(np.zeros(mdp_view.reward.shape), mdp_view.reward, 0.0), memory)
    for probe in range(probes):
        first_policy, second_policy = (
            extract_policy(random.gamma(0.5, size=mdp_view.reward.shape), mdp_view.reward, 0.0) for _ in range(2)
        )
        fraction = 0.01 if probe % 2 else 1.0  # Local and global differences.
        second_policy = first_policy + fraction * (second_policy - first_policy)
        policy = TablePolicy(first_policy, memory)
        response = world.step(current, policy)
        distance = np.linalg.norm(
            mdp.compute_policy_occupancy(mdp_view, first_policy[0], model.initial)
            - mdp.compute_policy_occupancy(mdp_view, second_policy[0], model.initial)
        )
        changes = [(float(distance), world.step(current, TablePolicy(second_policy, memory)))]
        for part, perturbed in enumerate(_perturb_model(current, random)):
            changes.append((_compute_distances(current, perturbed)[part], world.step(perturbed, policy)))
        for kind, (perturbation, perturbed_response) in enumerate(changes):
            if perturbation > min_perturbations[kind]:
                ratios[kind] = np.maximum(
                    ratios[kind], np.array(_compute_distances(response, perturbed_response)) / perturbation
                )
        largest_step = max(largest_step, sum(_compute_distances(current, response)))
        current = response
        retrained_model = world.step(retrained_model, deployed)
        best = best_response(retrained_model, regularization).occupancy
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = best / mdp.compute_policy_occupancy(retrained_model.mdp, deployed.table[0], retrained_model.initial)
        overlap = max(overlap, float(ratio[best > 1e-9].max()))
        deployed = TablePolicy(extract_policy(best, mdp_view.reward, DEFAULT_EXPLORATION), memory)
    # Ratios at the level of rounding error are 0.
    ratios[ratios < 1e-10 * np.array([[1, reward_scale], [1, reward_scale], [1 / reward_scale, 1]])] = 0
    (iota_p, iota_r), (pp, rp), (pr, rr) = ratios.tolist()
    return Sensitivity(iota_p, iota_r, pp, pr, rp, rr, largest_step, overlap)


def _compute_distances(first: Model, second: Model) -> tuple[float, float]:
    """Return the Euclidean distances between the transitions, and between the rewards."""
    probability_change = table.subtract_weights(first.table, second.table)
    reward_change = first.rewards - second.rewards
    reward_change[np.abs(reward_change) <= 1e-14 * np.abs(first.rewards)] = 0  # The rounding error of a large penalty.
    return float(np.linalg.norm(probability_change)), float(np.linalg.norm(reward_change))


def _perturb_model(model: Model, random: np.random.Generator) -> tuple[Model, Model]:
    """Return `model` with perturbed transitions, and with perturbed rewards."""
    outcomes = model.table
    rewards = model.rewards
    perturbed = table.normalize_rows(
        outcomes.with_weight(outcomes.weight * random.uniform(0.99, 1.01, len(outcomes.weight)))
    )
    reward_scale = compute_reward_scales(model).min()
    noise: Array = 0.01 * reward_scale * random.standard_normal(rewards.shape) * (np.abs(rewards) < 1e6 * reward_scale)
    return model.with_table(perturbed).replace(rewards=rewards), model.replace(rewards=rewards + noise)
