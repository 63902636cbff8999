"""HSTU models for retrieval and ranking: training, evaluation, cached serving and export."""
