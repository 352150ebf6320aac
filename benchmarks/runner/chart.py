"""Draws the chart of the README: one bar for each headline comparison."""

import matplotlib.pyplot as plt

from benchmarks.runner.results import ComparisonResult

# By comparison title. Training steps use the random shapes, on which no kernel was tuned.
BAR_LABELS = {
    "Training step: Adagrad, drawn shapes": "Adagrad step vs. FBGEMM",
    "Training step: SGD, drawn shapes": "SGD step vs. FBGEMM",
    "Ranking step: drawn shapes": "Ranking model vs. the fastest baseline",
    "keras2.Adagrad in a tf_keras model": "keras2.Adagrad vs. tf_keras",
    "accelerate(): training 26 tables": "accelerate() vs. the same program",
    "Step on a dynamic table vs. another library": "Dynamic table vs. Recommenders Addons",
    "Weighted matmul": "Sparse matmul vs. TensorFlow's fastest op",
    "unique": "unique vs. tf.unique",
}


def draw_chart(results: list[ComparisonResult], output_path: str) -> None:
    means = {result.comparison.title: result.compute_mean_ratio() for result in results}
    ratios = {label: means[title] for title, label in BAR_LABELS.items() if title in means}
    figure, axes = plt.subplots(figsize=(8, 0.7 + 0.28 * len(ratios)), layout="constrained")
    bars = axes.barh(list(ratios), list(ratios.values()))
    axes.bar_label(bars, [f"{ratio:.2g}×" for ratio in ratios.values()], padding=3)  # noqa: RUF001
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="Speedup (geometric mean)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output_path, dpi=100)
