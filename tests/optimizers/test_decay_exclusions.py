"""`exclude_from_weight_decay` survives saving and loading."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tf_sparse_ops import keras2

FRAMEWORKS = {"keras3": (keras, tso.optimizers), "keras2": (tf_keras, keras2)}


class DecayExclusionsTest(TestCase):
    @parameterized.product(framework=list(FRAMEWORKS), is_built=[False, True])
    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")  # If unbuilt.
    def test_reloaded_optimizer_decays_only_other_variables(self, framework, is_built):
        module, optimizers = FRAMEWORKS[framework]
        layers = [module.layers.Dense(2, None, True, "ones", "ones") for _ in range(2)]
        model = module.Sequential([module.Input((2,)), *layers])
        optimizer = optimizers.AdamW(0.5, weight_decay=0.5)
        optimizer.exclude_from_weight_decay([layers[1].kernel], ["bias"])
        model.compile(optimizer, "mse")
        if is_built:
            optimizer.build(model.trainable_variables)
        path = self.make_temp_path("model.keras")
        model.save(path)

        reloaded = module.models.load_model(path)
        variables = reloaded.trainable_variables
        reloaded.optimizer.apply_gradients([(tf.zeros(v.shape), v) for v in variables])
        actual = [np.unique(variable.numpy()).tolist() for variable in variables]
        self.assertEqual(actual, [[0.75], [1], [1], [1]])
