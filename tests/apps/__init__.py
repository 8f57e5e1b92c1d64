"""Real programs under the preload. One scenario serves every transport: see scenario.py."""
