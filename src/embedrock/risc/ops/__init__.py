"""The primitive ops, by family. Each holds its shape rule, its NumPy definition and its gradient."""
