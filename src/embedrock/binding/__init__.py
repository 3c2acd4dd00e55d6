"""What the bindings to deep-learning frameworks share. Nothing here imports a framework."""
