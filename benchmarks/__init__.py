"""gpupickle beside its peers: ``python -m benchmarks``, with requirements.txt installed."""
