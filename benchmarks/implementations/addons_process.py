"""Runs training steps of Recommenders Addons for `addons.py`.

The argument is a `LookupWorkload` as JSON. For each batch index on stdin, prints "ms <time>".
"""

import json
import os
import sys
import time

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding

from benchmarks.workloads import LookupWorkload, convert_ids_to_keys


def main() -> None:
    workload = LookupWorkload(**json.loads(sys.argv[1]))
    known_keys = convert_ids_to_keys(np.arange(workload.vocabulary_size))
    output_gradient = tf.constant(workload.make_output_gradient())
    layers = [
        dynamic_embedding.keras.layers.Embedding(
            workload.width, init_capacity=2 * workload.vocabulary_size, name=name
        )
        for name in workload.table_names
    ]
    for layer in layers:
        layer.params.upsert(known_keys, workload.make_table())
    optimizer = dynamic_embedding.DynamicEmbeddingOptimizer(
        tf.keras.optimizers.legacy.Adagrad(0.01)
    )

    @tf.function
    def run_step(*features: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            sums = [
                tf.reduce_sum(layer(keys), 1) for layer, keys in zip(layers, features, strict=True)
            ]
            pooled = tf.concat(sums, 1)
        variables = [variable for layer in layers for variable in layer.trainable_variables]
        gradients = tape.gradient(pooled, variables, output_gradient)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    inputs = [
        [tf.constant(known_keys[bags.dense_ids]) for bags in batch.values()]
        for batch in workload.make_multi_table_batches()
    ]
    for line in sys.stdin:
        start_time = time.perf_counter()
        run_step(*inputs[int(line)])
        print("ms", 1e3 * (time.perf_counter() - start_time), flush=True)


if __name__ == "__main__":
    main()
