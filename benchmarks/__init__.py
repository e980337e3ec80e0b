"""rn50 beside its peers. `docs/performance.md` gives the commands and the results."""
