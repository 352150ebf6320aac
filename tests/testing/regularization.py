"""Regularization factors and ids for the regularizer tests."""

import numpy as np

L1_FACTOR, L2_FACTOR = 2.0**-7, 2.0**-6
ID_BATCHES = np.array([[1, 1, 3], [0, 3, 5], [8, 2, 2], [4, 7, 1]])
