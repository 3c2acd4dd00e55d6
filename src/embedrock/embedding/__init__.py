"""Embedding tables, the features that read them, and the engines that look them up and train them."""
