"""What each member adds to GuidedRegressor's ensemble, on the development tables and the tables of configs/.

Each member is fitted once per training sample. Every sub-ensemble is then scored from those predictions, which
--cache keeps between runs. A ratio above 1 means that the error is higher without the member.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory, Parallel, delayed

from bench.peers.common import parse_options
from bench.peers.tables import build_matrix, draw_from_source, find_tables
from confssl import HealthIndex
from confssl.core.errors import InsufficientDataError
from confssl.core.metrics import MRE
from confssl.core.threads import limit_threads
from confssl.data.tables.sampling import TrainingSample
from confssl.models.ensemble.weighted_ensemble import compute_weights, cross_validate_members
from confssl.models.preprocessing.rows import EncodedRows

# Sample sizes, and the prior weights of the candidate members. "matern" is no longer in the ensemble.
EXPERIMENTS = {
    "small": ([20, 50], {"chi+matern": 1, "sampled": 3, "product": 1, "chi+trees": 1}),
    "medium": ([200], {"chi+matern": 1, "matern": 1, "product": 1, "chi+trees": 1}),
    "large": ([5000], {"chi+boosting": 1, "boosting": 1}),
}
ADDITIONAL_TABLES = ["Dune", "x264", "Lrzip", "sort", "grep", "machine"]
SYSTEMS = {"ss-a": "storm", "ss-i": "storm", "ss-j": "storm"}
MAX_TEST_ROWS = 1000


def collect_predictions(sample: TrainingSample, seed: int, names: list[str]) -> tuple:
    """Return the members' out-of-fold residuals and scaled test predictions, the target's scale and the test target."""
    test_rows = np.random.default_rng(seed).permutation(np.flatnonzero(sample.test_target > 0))[:MAX_TEST_ROWS]
    chi = HealthIndex(random_state=seed).fit(sample.configurations, sample.target)
    x, x_test = map(chi.encoding_.encode, (sample.configurations, sample.test_configurations.iloc[test_rows]))
    rows = EncodedRows(x, chi.scale_.transform(sample.target), sample.groups)
    with limit_threads():
        members, (means, _), _ = cross_validate_members(names, chi.encoding_, rows, chi.seed_)
        predictions = np.column_stack([member.predict(x_test) for member in members])
    return means - rows.z[:, None], predictions, chi.scale_, sample.test_target[test_rows]


def score_ensembles(prior_weights: dict[str, int], residuals, predictions, scale, target) -> dict[str, float]:
    """Return the test error of the full ensemble, and of the ensemble without each member."""
    errors, priors = {}, np.array([*prior_weights.values()])
    for removed in ["none", *prior_weights]:
        kept = np.array([name != removed for name in prior_weights])
        weights = compute_weights(priors[kept], residuals[:, kept])
        errors[removed] = MRE.score(target, scale.inverse_transform(predictions[:, kept] @ weights))
    return errors


def measure_log_ratios(data: Path, experiment: str, repeats: int, jobs: int, cache: str) -> pd.DataFrame:
    """Return, for each system and member, the mean log ratio of the error without the member to that with it."""
    suite = find_tables(data, "suite")
    sources = {name: source for name, source in suite.items() if source.dataset_config.role == "development"}
    sources |= find_tables(data, build_matrix(ADDITIONAL_TABLES))
    sizes, prior_weights = EXPERIMENTS[experiment]
    collect, errors = Memory(cache or None, verbose=0).cache(collect_predictions), {}
    for name, source in sources.items():
        for size in sizes:
            try:
                samples = list(draw_from_source(source, size, repeats))
            except InsufficientDataError:
                continue
            results = Parallel(jobs)(delayed(collect)(sample, seed, [*prior_weights]) for sample, seed in samples)
            errors[name, size] = pd.DataFrame(score_ensembles(prior_weights, *result) for result in results).mean()
    table = pd.DataFrame(errors).T
    by_table = np.log(table.div(table.pop("none"), axis=0)).groupby(level=0).mean()
    return by_table.groupby(lambda name: SYSTEMS.get(name, name)).mean()


def main() -> None:
    options = parse_options(__doc__, list(EXPERIMENTS), repeats=5, jobs=2, cache="")
    for experiment in options.part or EXPERIMENTS:
        ratios = measure_log_ratios(options.data, experiment, options.repeats, options.jobs, options.cache)
        without_each_system = np.exp((ratios.sum() - ratios) / (len(ratios) - 1))
        summary = {
            "error ratio": np.exp(ratios.mean()),
            "standard error": ratios.sem(),
            "lowest without one system": without_each_system.min(),
            "highest without one system": without_each_system.max(),
            "systems helped": (ratios > 0).sum(),
        }
        print(f"{EXPERIMENTS[experiment][0]} labelled rows, {len(ratios)} systems:")
        print(pd.DataFrame(summary).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
