"""The choice between kernels and fallbacks, on other devices and under XLA."""

import types
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase
from tests.testing.execution_modes import EXECUTION_MODES, KERNEL_MODES, wrap_for_mode
from tests.testing.padded_model import PADDED_IDS, make_padded_model
from tests.testing.parameters import ALL_CASES
from tf_sparse_ops._src.common import dispatch


def can_use_kernels_on(device):
    return dispatch.can_use_kernels(types.SimpleNamespace(device=device))


class DispatchTest(TestCase):
    def test_kernels_run_only_on_cpu_devices(self):
        for device in ("", "/job:ps/task:1", "/job:ps/task:1/device:CPU:0"):
            self.assertTrue(can_use_kernels_on(device), device)
        for device in ("/device:GPU:0", "/job:worker/device:TPU:1"):
            self.assertFalse(can_use_kernels_on(device), device)

    @parameterized.parameters(*EXECUTION_MODES)
    def test_execution_mode_selects_kernel_or_fallback(self, mode):
        uses_kernels = wrap_for_mode(mode, lambda: can_use_kernels_on(""))()
        self.assertEqual(bool(uses_kernels), mode in KERNEL_MODES)

    def test_compile_disables_xla_on_host_with_accelerator(self):
        devices = [tf.config.PhysicalDevice(f"/physical_device:{t}:0", t) for t in ("CPU", "GPU")]
        with mock.patch.object(tf.config, "list_physical_devices", return_value=devices):
            sparse_model = make_padded_model()
            dense_model = keras.Sequential([keras.layers.Dense(1)])
            for model in (sparse_model, dense_model):
                model.compile(tso.optimizers.SGD(), "mse")
        self.assertEqual((sparse_model.jit_compile, dense_model.jit_compile), (False, True))

    @parameterized.parameters(
        ("LazyAdam", {}),
        ("Ftrl", {"clipnorm": 0.1}),
        ("RowwiseAdagrad", {"gradient_accumulation_steps": 2, "clipvalue": 0.1}),
        ("Adafactor", {"global_clipnorm": 0.1}),
    )
    @pytest.mark.slow
    def test_fit_under_xla_matches_kernels(self, name, options):
        models = [make_padded_model(), make_padded_model()]
        # With ALL_CASES the last batch is smaller, which compiles a second program.
        fit_options = (
            {"batch_size": 2, "epochs": 3} if ALL_CASES else {"batch_size": 3, "epochs": 6}
        )
        for model, jit_compile in zip(models, (False, True), strict=True):
            optimizer = getattr(tso.optimizers, name)(0.1, **options)
            model.compile(optimizer, "mse", jit_compile=jit_compile)
            model.fit(PADDED_IDS, np.arange(3.0), shuffle=False, verbose=0, **fit_options)
        self.assertTrue(models[1].jit_compile)
        for pair in zip(*(model.weights for model in models), strict=True):
            self.assertWithinRoundingError(*pair, "float32", operation_count=64)
