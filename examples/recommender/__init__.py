"""An HSTU recommender: training, evaluation, cached serving and export."""
