"""Trains a sparse linear classifier with tf_sparse_ops, and the same model with Keras alone.

By default the data is a generated click log. --train and --test take LIBSVM files with two classes,
which may be compressed.
"""

import argparse
import io
import sys
import time

import keras
import numpy as np
import scipy.sparse
import sklearn.datasets
import sklearn.metrics
import tensorflow as tf
import xopen

import tf_sparse_ops as tso

Examples = tuple[scipy.sparse.csr_matrix, np.ndarray]  # Features and labels.
# A large initial value limits the step size of a feature that occurs only once.
INITIAL_ACCUMULATOR = 400.0


def generate_click_log(
    example_count: int = 120_000, field_count: int = 30, feature_count: int = 2**22
) -> list[Examples]:
    """Returns training and test examples of hashed, long-tailed ids.

    One in five of the frequent ids affects the label.
    """
    rng = np.random.default_rng(0)
    ranks = np.exp(rng.random((example_count, field_count)) * np.log(50_000)).astype(np.int64)
    ids = (ranks * field_count + np.arange(field_count)) * 2654435761 % feature_count
    true_weights = rng.normal(0, 2, feature_count) * (rng.random(feature_count) < 0.2)
    logits = (true_weights[ids] * (ranks < 300)).sum(1)
    labels = logits + rng.logistic(size=example_count) > 1
    row_splits = np.arange(0, ids.size + 1, field_count)
    features = scipy.sparse.csr_matrix(
        (np.ones(ids.size), ids.ravel(), row_splits), (example_count, feature_count)
    )
    train_count = example_count * 5 // 6
    return [
        (features[:train_count], labels[:train_count]),
        (features[train_count:], labels[train_count:]),
    ]


def read_file(path: str) -> Examples:
    """Reads one LIBSVM file, or exits with an error message."""
    try:
        with xopen.xopen(path, "rt", threads=0, encoding="utf-8-sig", errors="replace") as file:
            content = io.BytesIO(file.read().encode())
    except Exception as error:  # Each compression format raises its own exception types.
        sys.exit(f"Cannot read {path}: {error}")
    try:
        return sklearn.datasets.load_svmlight_file(content, zero_based=True)
    except OverflowError:
        sys.exit(f"{path} has a feature index above {2**31 - 1:,}; hash the ids to a smaller range")
    except ValueError as error:
        sys.exit(f"Cannot read {path} as LIBSVM ('label id:value ...', ids ascending): {error}")


def read_libsvm(*paths: str) -> list[Examples]:
    """Reads files with a common feature count. The larger of the two labels becomes `True`."""
    datasets: list[Examples] = []
    for path in paths:
        features, labels = read_file(path)
        if len(labels) == 0:
            sys.exit(f"{path} must contain at least 1 example; got 0")
        classes = np.unique(labels).tolist()
        if len(classes) != 2:
            sys.exit(f"{path} must have 2 distinct labels; got {len(classes)}: {classes[:5]}")
        expected_classes = np.unique(datasets[0][1]).tolist() if datasets else classes
        if classes != expected_classes:
            sys.exit(f"{path} must have the labels {expected_classes} of {paths[0]}; got {classes}")
        non_finite_values = features.data[~np.isfinite(features.data)]
        if non_finite_values.size:
            sys.exit(f"Feature values in {path} must be finite; got {non_finite_values[0]}")
        datasets.append((features, labels))
    feature_count = max(features.shape[1] for features, _ in datasets)
    for features, _ in datasets:
        features.resize(features.shape[0], feature_count)
    return [(features, labels == labels.max()) for features, labels in datasets]


def make_dataset(examples: Examples, batch_size: int) -> tf.data.Dataset:
    features, labels = examples
    entries = features.tocoo()
    indices = np.stack([entries.row, entries.col], 1)
    matrix = tf.SparseTensor(indices, entries.data.astype(np.float32), features.shape)
    dataset = tf.data.Dataset.from_tensor_slices((tf.sparse.reorder(matrix), labels))
    return dataset.batch(batch_size).cache()


def train_and_evaluate(
    title: str,
    layer: keras.Layer,
    optimizer: keras.Optimizer,
    datasets: list[tf.data.Dataset],
    examples: list[Examples],
    epoch_count: int,
) -> str:
    """Returns one line of the report. `datasets` and `examples` are both [training, test]."""
    (train_features, _), (_, test_labels) = examples
    train_dataset, test_dataset = datasets
    example_count, feature_count = train_features.shape
    model = keras.Sequential([keras.Input((feature_count,), sparse=True), layer])
    # With a summed loss, the learning rate and l1 have the same meaning at every batch size.
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum"))
    print(f"\n{title}")
    start_times: list[float] = []
    epoch_seconds: list[float] = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: start_times.append(time.perf_counter()),
        on_epoch_end=lambda *_: epoch_seconds.append(time.perf_counter() - start_times[-1]),
    )
    verbosity = 1 if sys.stdout.isatty() else 2
    model.fit(
        train_dataset, epochs=epoch_count, shuffle=False, callbacks=[timer], verbose=verbosity
    )
    auc = sklearn.metrics.roc_auc_score(test_labels, model.predict(test_dataset, verbose=0))
    kernel = layer.kernel.numpy()
    return (
        f"{title:<14}{auc:>9.4f}{np.mean(kernel == 0):>14.2%}{np.count_nonzero(kernel):>10,}"
        f"{example_count / np.median(epoch_seconds):>12,.0f}"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", help="a LIBSVM file")
    parser.add_argument("--test", help="a LIBSVM file")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, help="by default 1%% of the data, 64 to 1,024")
    parser.add_argument("--learning-rate", type=float, default=1.0)
    parser.add_argument("--l1", type=float, default=0.05, help="larger gives a sparser model")
    args = parser.parse_args()
    if (args.train is None) != (args.test is None):
        parser.error(
            f"--train and --test must be set together; got --train={args.train}, --test={args.test}"
        )
    for option, value, min_value in [
        ("--epochs", args.epochs, 1),
        ("--batch-size", args.batch_size, 1),
        ("--learning-rate", args.learning_rate, 0),
        ("--l1", args.l1, 0),
    ]:
        if value is not None and value < min_value:
            parser.error(f"{option} must be at least {min_value}; got {value}")
    return args


def main() -> None:
    args = parse_arguments()
    (features, labels), test_examples = (
        read_libsvm(args.train, args.test) if args.train else generate_click_log()
    )
    order = np.random.default_rng(0).permutation(len(labels))
    examples = [(features[order], labels[order]), test_examples]
    batch_size = args.batch_size or min(max(len(labels) // 100, 64), 1024)
    datasets = [make_dataset(split, batch_size) for split in examples]
    print(f"{len(labels):,} training examples with {features.shape[1]:,} features")
    implementations = {
        "tf_sparse_ops": (
            tso.layers.SparseDense(1, kernel_initializer="zeros"),
            tso.optimizers.ProximalAdagrad(args.learning_rate, INITIAL_ACCUMULATOR, args.l1),
        ),
        # Keras has no proximal Adagrad, so this model has no l1.
        "stock Keras": (
            keras.layers.Dense(1, kernel_initializer="zeros"),
            keras.optimizers.Adagrad(args.learning_rate, INITIAL_ACCUMULATOR),
        ),
    }
    report_lines = [
        train_and_evaluate(title, layer, optimizer, datasets, examples, args.epochs)
        for title, (layer, optimizer) in implementations.items()
    ]
    print(f"\n{'':14}{'test AUC':>9}{'zero weights':>14}{'non-zero':>10}{'examples/s':>12}")
    print("\n".join(report_lines))


if __name__ == "__main__":
    main()
