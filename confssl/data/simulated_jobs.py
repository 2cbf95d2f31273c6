"""Simulates a job trace in which each user's jobs are correlated.

Each user has a few applications, and runs one at a time in a campaign of similar jobs. Requested times are
round numbers well above the run time, some jobs crash early, and jobs with more CPUs wait longer.
"""

import numpy as np

_USER_COUNT, _APPLICATIONS_PER_USER = 120, 4
_TIME_LIMITS = np.array([600, 1800, 3600, 7200, 14400, 28800, 43200, 86400, 172800, 259200])
_HOURLY_ACTIVITY = 0.2 + np.exp(-(((np.arange(24) - 14) / 4.5) ** 2))


def simulate_jobs(jobs: int = 50_000, seed: int = 0) -> str:
    """Return the text of an SWF file with `jobs` simulated jobs."""
    rng = np.random.default_rng(seed)
    application_count = _USER_COUNT * _APPLICATIONS_PER_USER
    base_log_cpus = rng.choice(8, application_count, p=[0.3, 0.1, 0.13, 0.15, 0.13, 0.1, 0.06, 0.03])
    base_run_time = rng.lognormal(7.3, 1.4, application_count)
    base_memory = rng.lognormal(12.5, 0.9, application_count)
    overestimation = rng.lognormal(1.2, 0.6, _USER_COUNT)

    campaign = np.repeat(np.arange(jobs), rng.geometric(1 / 12, jobs))[:jobs]
    campaign_count = campaign[-1] + 1
    activity = 1 / np.arange(1, _USER_COUNT + 1)
    user = rng.choice(_USER_COUNT, campaign_count, p=activity / activity.sum())[campaign]
    application_rank = np.minimum(rng.geometric(0.55, campaign_count), _APPLICATIONS_PER_USER) - 1
    application = user * _APPLICATIONS_PER_USER + application_rank[campaign]

    hour = rng.choice(24, campaign_count, p=_HOURLY_ACTIVITY / _HOURLY_ACTIVITY.sum()) + rng.random(campaign_count)
    campaign_start = 86400 * rng.integers(0, max(jobs // 300, 1), campaign_count) + 3600 * hour
    elapsed = np.cumsum(rng.exponential(rng.lognormal(6.3, 1.3, campaign_count)[campaign]))
    submit_time = campaign_start[campaign] + elapsed - elapsed[np.searchsorted(campaign, campaign)]

    rescaling = rng.choice([-1, 0, 1], campaign_count, p=[0.15, 0.7, 0.15])[campaign]
    requested_cpus = 2 ** np.maximum(base_log_cpus[application] + rescaling, 0)
    # A job that requests more than one node of 12 cores is allocated whole nodes.
    cpus = np.where(requested_cpus > 12, np.ceil(requested_cpus / 12) * 12, requested_cpus)
    expected = base_run_time[application] * 0.6**rescaling * rng.lognormal(0, 0.5, campaign_count)[campaign]
    limit = _TIME_LIMITS[np.searchsorted(_TIME_LIMITS[:-1], expected * overestimation[user])]
    crashed = rng.random(jobs) < rng.beta(0.4, 4, campaign_count)[campaign]
    unlimited_run_time = np.where(crashed, rng.exponential(25, jobs), expected * rng.lognormal(0, 0.2, jobs))
    run_time = np.clip(unlimited_run_time, 1, limit).round()

    fields = np.full((jobs, 18), -1.0)
    fields[:, 1:15] = np.column_stack(
        [
            submit_time,
            rng.exponential(20 * cpus**0.8 * (limit / 3600) ** 0.5),
            run_time,
            cpus,
            run_time * rng.beta(8, 2, application_count)[application] * requested_cpus / cpus,
            base_memory[application] * rng.lognormal(0, 0.15, jobs),
            requested_cpus,
            limit,
            2 ** np.ceil(np.log2(base_memory[application] * 1.5)),
            ~crashed & (unlimited_run_time <= limit),
            user + 1,
            user // 8 + 1,
            application + 1,
            1 + (limit > 14400),
        ]
    )
    fields = fields[np.argsort(submit_time)].round().astype(np.int64)
    fields[:, 0] = np.arange(1, jobs + 1)
    lines = (" ".join(map(str, row)) for row in fields.tolist())
    return "\n".join(["; Simulated by confssl. This is not a real system.", *lines, ""])
