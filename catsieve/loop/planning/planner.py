"""Selection of the next candidates: the initial design, then posterior, stop rule and batch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from catsieve.acquisition.audits import insert_audits
from catsieve.acquisition.batch import predict_success_probability, select_batch
from catsieve.acquisition.calibration import Calibration
from catsieve.acquisition.completion import is_reserve_reached, plan_completion, reserve_budget
from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.estimates import calibrate_estimates, treat_estimates_as_results
from catsieve.acquisition.fidelity import FidelityPolicy
from catsieve.acquisition.final_site_tracker import FinalSiteTracker
from catsieve.acquisition.improvement import (
    estimate_merge_probability,
    forecast_improvements,
    tabulate_results,
)
from catsieve.acquisition.initial_design import select_first_round, select_initial_design
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.prerelaxation_queue import UNRELAXED_DISCOUNT, select_prerelaxation_rows
from catsieve.acquisition.records import TO_CONVERGENCE, CampaignSnapshot, Plan
from catsieve.acquisition.relations import StartRelations
from catsieve.acquisition.samples import PosteriorSamples
from catsieve.acquisition.site_kinds import SiteKindCache
from catsieve.acquisition.stopping import apply_stop_rule, has_hits, is_model_validated, is_out_of_reach
from catsieve.loop.planning.trainer import SurrogateTrainer
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.parallel import set_thread_count
from catsieve.surrogates.posterior import Posterior

MIN_LABEL_COUNT = 2  # to fit any model

type Sampler = Callable[[Calibration], PosteriorSamples]


class Planner:
    """Selects the candidates to calculate next, or gives a reason to stop.

    Args:
        objective: The `[objective]` section.
        acquisition: The `[acquisition]` section.
        surrogate: The `[surrogate]` section.
        seed: The campaign's seed.
        directory: The campaign directory, where the model is saved.
        background: Refit in a thread. Otherwise a plan depends only on `seed` and the snapshots so far.
    """

    def __init__(
        self,
        objective: ObjectiveConfig,
        acquisition: AcquisitionConfig,
        surrogate: SurrogateConfig,
        seed: int,
        directory: Path,
        background: bool,
    ) -> None:
        self.objective = create_objective(objective)
        self.acquisition = acquisition
        self.seed = seed
        self.trainer = SurrogateTrainer(surrogate, seed, directory, background)
        self.final_sites = FinalSiteTracker()
        self._site_kinds = SiteKindCache()
        self._is_random = acquisition.function == "random"
        self._thread_count = torch.get_num_threads()

    def close(self) -> None:
        """Cancel any background fit."""
        self.trainer.close()

    def plan(self, pool: Pool, snapshot: CampaignSnapshot, count: int, spare_count: int = 0) -> Plan:
        """Return the next rows to calculate, best first, or a stop reason.

        Args:
            pool: The candidates.
            snapshot: Their states and results.
            count: The maximum number of rows to start now. 0 only predicts, and saves the model.
            spare_count: Further rows for workers that become free later, if all of `count` may start.
        """
        set_thread_count(self._thread_count)
        snapshot = calibrate_estimates(snapshot)
        config = self.acquisition
        selected_count = int((snapshot.order > 0).sum())
        label_count = int(snapshot.has_label.sum())
        pending_count = len(snapshot.pending_rows)
        external_count = self.trainer.count_external_labels(snapshot)
        rng = np.random.default_rng([self.seed, selected_count])

        # Whatever the number of workers, limit the calculations that are selected on the current labels.
        max_pending_count = max(config.initial, config.batch, (label_count + external_count) // 2)
        batch_size = max(min(count, max_pending_count - pending_count), 0)
        if 0 < batch_size == count:
            batch_size += spare_count

        if count and not self._is_random and is_out_of_reach(self.objective, pool.table, snapshot):
            return replace(Plan.from_rows(np.empty(0, int)), stop_reason=self.objective.no_solution_reason)

        # With a potential, the model guides even the first picks.
        uses_potential = self.trainer.uses_potential(pool)
        first_round = None if uses_potential else select_first_round(pool, snapshot, config)
        # While searches are waiting, the first round of their groups has priority on the budget.
        is_first_round = first_round is not None and (len(first_round) > 0 or snapshot.is_pool_growing)
        first_round_rows = np.empty(0, int)
        if first_round is not None and count:
            first_round_rows = first_round[: count + spare_count]

        preferred_label_count = max(config.initial // 2, MIN_LABEL_COUNT)
        is_cold_start = not self.trainer.warm_start and external_count < config.initial
        if is_cold_start and not uses_potential:
            self.trainer.start_early_fit(
                pool, snapshot, max(preferred_label_count, config.initial - pending_count)
            )
            missing_design_count = max(config.initial - selected_count, 0) if first_round is None else 0
            needs_design = missing_design_count or label_count + pending_count < MIN_LABEL_COUNT
            if batch_size and not is_first_round and needs_design:
                design_size = min(batch_size, max(missing_design_count, MIN_LABEL_COUNT))
                return Plan.from_rows(select_initial_design(pool, snapshot, design_size, rng))
            expects_more_labels = count and (pending_count or is_first_round)
            if label_count < (preferred_label_count if expects_more_labels else MIN_LABEL_COUNT):
                return Plan.from_rows(first_round_rows, "first round")

        calibration = Calibration.from_snapshot(treat_estimates_as_results(snapshot), pool.table["group"])
        posterior = self.trainer.compute_posterior(pool, snapshot)
        if not count:
            self.trainer.save_model(pool, snapshot, calibration.scale)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(rng.integers(2**63)))
            plan = self._plan_with_model(
                pool, snapshot, posterior, calibration, 0 if is_first_round else batch_size, rng
            )
        if uses_potential and is_cold_start and label_count < preferred_label_count:
            # These errors share the potential's unknown offset, so they must not enter the calibration.
            no_predictions = np.full(len(plan.rows), np.nan)
            return replace(plan, mean=no_predictions, sigma=no_predictions)
        if not is_first_round:
            return plan
        return replace(
            plan,
            rows=first_round_rows,
            max_force_calls=np.full(len(first_round_rows), TO_CONVERGENCE),
            mean=posterior.mean.numpy()[first_round_rows],
            sigma=posterior.sigma.numpy()[first_round_rows],
            stop_reason=None,
            selection_reason="first round",
            has_more=True,
        )

    def _plan_with_model(
        self,
        pool: Pool,
        snapshot: CampaignSnapshot,
        posterior: Posterior,
        calibration: Calibration,
        batch_size: int,
        rng: np.random.Generator,
    ) -> Plan:
        config = self.acquisition
        objective = self.objective
        is_guided = self.trainer.uses_potential(pool) and not self._is_random
        site_kinds = self._site_kinds.find_kinds(pool, np.flatnonzero(snapshot.order))
        relations = StartRelations.from_pool(pool, site_kinds)
        draw_samples = self._create_sampler(pool, snapshot, posterior, relations)
        calibrated_samples = draw_samples(calibration)
        selection_samples, is_eligible, stop_reason = self._apply_stop_rule(
            calibrated_samples, calibration, draw_samples
        )
        is_first_pass = is_guided and snapshot.is_pool_growing
        if is_first_pass:
            # The groups of the waiting searches need budget too, so each group gets only one pick until then.
            has_pick = np.isin(relations.groups, relations.groups[snapshot.order > 0])
            is_eligible = snapshot.has_state("open") & ~has_pick
            stop_reason = None

        # The batch.
        kernel_inputs = posterior.pool_features.kernel_inputs.numpy()
        value_factors = predict_success_probability(kernel_inputs, snapshot, is_eligible, relations.is_marked)
        if is_guided:
            value_factors[~relations.is_relaxed] *= UNRELAXED_DISCOUNT
        fidelity_policy = FidelityPolicy(pool.table, snapshot, relations, posterior, objective, config)
        value_factors *= fidelity_policy.value_weights
        rows, acquisition_values = select_batch(
            config.function,
            selection_samples,
            pool.table,
            is_eligible,
            value_factors,
            0 if stop_reason else batch_size,
        )
        if is_first_pass:
            rows = rows[np.sort(np.unique(relations.groups[rows], return_index=True)[1])]
        elif is_guided and config.function == "auto" and config.window is None:
            rows = insert_audits(rows, snapshot, relations, rng)
        predictions = calibrated_samples.summarize(acquisition_values)

        # The calculations that the reported rows still need.
        if (
            not self._is_random
            and objective.has_solution
            and (stop_reason or is_reserve_reached(rows, snapshot))
        ):
            # Use the predictions that queries will read, so that both rank the same groups first.
            completion = plan_completion(calibrated_samples, predictions, pool.table, config)
            if not stop_reason:
                if completion.has_undoped_groups and objective.reserves_budget:
                    rows = reserve_budget(rows, completion.rows, pool.table, snapshot)[:batch_size]
            elif len(completion.rows) and config.window is None:
                rows = completion.rows[:batch_size]
                stop_reason = None
            elif objective.no_solution_reason and not completion.winner_count:
                stop_reason = objective.no_solution_reason

        # In a large pool, a selected start is relaxed on the potential first, and may then be selected again.
        prerelaxation_rows = np.empty(0, int)
        if is_guided and len(rows):
            prerelaxation_rows = select_prerelaxation_rows(rows, acquisition_values, relations)
            rows = rows[relations.is_relaxed[rows]]

        plan = Plan(
            rows=rows,
            mean=posterior.mean.numpy()[rows],
            sigma=posterior.sigma.numpy()[rows],
            predictions=predictions,
            stop_reason=stop_reason,
            confidence=calibrated_samples.confidence,
            prerelaxation_rows=prerelaxation_rows,
            potential_weight=posterior.potential_weight,
        )
        return fidelity_policy.add_continuations(plan, selection_samples, batch_size)

    def _create_sampler(
        self,
        pool: Pool,
        snapshot: CampaignSnapshot,
        posterior: Posterior,
        relations: StartRelations,
    ) -> Sampler:
        """Return a function that draws posterior samples, with the links and improvements learned so far."""
        objective = self.objective
        mean = posterior.mean.numpy()
        results = tabulate_results(treat_estimates_as_results(snapshot), relations)
        final_rows = self.final_sites.find_equivalent_rows(pool, snapshot)
        links = relations.find_links(snapshot, mean, final_rows, estimate_merge_probability(results))

        def draw_samples(calibration: Calibration) -> PosteriorSamples:
            improvements = None
            if objective.selects_groups and objective.has_solution:
                sigma = calibration.widening * posterior.sigma.numpy()
                tolerance = objective.config.tolerance
                improvements = forecast_improvements(snapshot, relations, results, mean, sigma, tolerance)
            return PosteriorSamples(
                objective, pool.table, snapshot, posterior, calibration, links, improvements
            )

        return draw_samples

    def _apply_stop_rule(
        self, samples: PosteriorSamples, calibration: Calibration, draw_samples: Sampler
    ) -> tuple[PosteriorSamples, np.ndarray, str | None]:
        """Return the samples to select from, a mask of the eligible candidates, and any stop reason."""
        config = self.acquisition
        no_solution_reason = self.objective.no_solution_reason
        is_eligible = samples.snapshot.has_state("open")
        stop_reason = None
        if self._is_random:
            return samples, is_eligible, None
        if is_model_validated(calibration, config):
            is_eligible, stop_reason = apply_stop_rule(samples, config)
            # One overlooked site type can hold much of a ranking, so a stop must hold with wider errors too.
            if stop_reason:
                samples = draw_samples(calibration.widen())
                is_eligible, stop_reason = apply_stop_rule(samples, config)
        elif no_solution_reason and samples.group_calculated_minimum.isfinite().all():
            # Every group has a result, so much wider errors can replace the validation of the predictions.
            widest_samples = draw_samples(calibration.widen().widen())
            if not has_hits(widest_samples, config.confidence):
                stop_reason = no_solution_reason
        return samples, is_eligible, stop_reason
