"""Pickles name the module of a class, and the modules of release 0.3.0 have moved."""

import pickle

from absl.testing import parameterized

import tf_sparse_ops as tso
from tests.testing.base import TestCase


class PickledObjectsTest(TestCase):
    @parameterized.parameters(
        ("optimizers.classes", lambda: tso.optimizers.Adagrad(0.25)),
        ("layers.embedding_bag", lambda: tso.layers.EmbeddingBag(5, 2, combiner="mean")),
        ("layers.dynamic_bag", lambda: tso.layers.DynamicEmbeddingBag(2, min_count=3)),
        ("layers.sparse_dense", lambda: tso.layers.SparseDense(2)),
    )
    def test_pickle_with_former_module_path_loads(self, former_module, make_object):
        original = make_object()
        current_path = f"{type(original).__module__}\n".encode()
        data = pickle.dumps(
            original, protocol=3
        )  # This protocol ends a module path with a newline.
        self.assertIn(current_path, data)
        former_path = f"tf_sparse_ops.{former_module}\n".encode()
        loaded = pickle.loads(data.replace(current_path, former_path))
        self.assertIs(type(loaded), type(original))
        self.assertEqual(loaded.get_config(), original.get_config())

    @parameterized.parameters("layers.collection", "_src.layers.collection")
    def test_collection_specs_with_former_module_path_load(self, former_module):
        specs = [tso.layers.Table(5, 2), tso.layers.Feature("items", "mean")]
        current_path = f"{tso.layers.Table.__module__}\n".encode()
        data = pickle.dumps(specs, protocol=3)
        self.assertIn(current_path, data)
        former_path = f"tf_sparse_ops.{former_module}\n".encode()
        self.assertEqual(pickle.loads(data.replace(current_path, former_path)), specs)
