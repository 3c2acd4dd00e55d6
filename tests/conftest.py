from hypothesis import HealthCheck, settings

# Seeded, so that a failure repeats. No deadline, because the first example of a shape compiles its kernels.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
