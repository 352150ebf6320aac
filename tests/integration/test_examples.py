"""Runs the examples."""

import bz2
import codecs
import lzma
import re
from pathlib import Path

import numpy as np
import pytest
import sklearn.datasets

from examples import classifier
from tests.testing import processes
from tests.testing.base import TestCase
from tests.testing.paths import REPOSITORY_ROOT

LIBSVM_CONTENT = b"1 0:1 3:0.5\n-1 2:2\n"


def run_example(name, *arguments, check=True):
    script_path = REPOSITORY_ROOT / "examples" / f"{name}.py"
    module_name = "tests.testing.programs.run_script"
    return processes.run_module(module_name, script_path, *arguments, check=check)


def parse_report(output):
    """Returns the numbers in each of the last two lines of `output`."""
    return [
        [float(number.replace(",", "")) for number in re.findall(r"\d[\d.,]*", line)]
        for line in output.splitlines()[-2:]
    ]


class LibsvmReaderTest(TestCase):
    def write_file(self, name, content):
        path = self.make_temp_path(name)
        Path(path).write_bytes(content)
        return path

    def test_reads_compressed_files_byte_order_marks_and_crlf(self):
        for name, content in [
            ("bom.svm", codecs.BOM_UTF8 + LIBSVM_CONTENT.replace(b"\n", b"\r\n")),
            ("data.svm.xz", lzma.compress(LIBSVM_CONTENT)),
            ("data.svm.bz2", bz2.compress(codecs.BOM_UTF8 + LIBSVM_CONTENT)),
        ]:
            ((features, labels),) = classifier.read_libsvm(self.write_file(name, content))
            self.assertAllEqual(features.toarray(), [[1, 0, 0, 0.5], [0, 0, 2, 0]])
            self.assertAllEqual(labels, [True, False])

    def test_invalid_file_exits_with_path_and_cause(self):
        for name, content, cause in [
            ("truncated.svm.bz2", bz2.compress(LIBSVM_CONTENT)[:-9], "ended before"),
            ("large.svm", LIBSVM_CONTENT + b"1 4000000000:1\n", "index above 2,147,483,647"),
        ]:
            with self.assertRaisesRegex(SystemExit, f"^.*{name}.*{cause}.*$"):
                classifier.read_libsvm(self.write_file(name, content))

    @pytest.mark.slow
    def test_csv_file_fails_with_message_on_stderr(self):
        path = self.write_file("table.csv", b"label,a\n1,2\n")
        stderr = run_example("classifier", "--train", path, "--test", path, check=False)
        self.assertRegex(stderr, "Cannot read .*table.csv as LIBSVM")


@pytest.mark.slow
class ExamplesTest(TestCase):
    def write_libsvm_files(self):
        """Returns the paths of a training file, and of a test file with fewer features."""
        features = (self.rng.random((3000, 200)) < 0.05).astype(float)
        labels = np.where(features[:, :20].sum(1) > features[:, 20:40].sum(1), 1, -1)
        train_path = self.make_temp_path("train.svm")
        test_path = self.make_temp_path("test.svm")
        sklearn.datasets.dump_svmlight_file(features[:2500], labels[:2500], train_path)
        sklearn.datasets.dump_svmlight_file(features[2500:, :150], labels[2500:], test_path)
        return train_path, test_path

    def test_classifier_auc_matches_keras_on_click_log(self):
        output = run_example("classifier", "--epochs", 3, "--batch-size", 1024)
        (auc, *_), (keras_auc, *_) = parse_report(output)
        self.assertGreater(auc, 0.8)
        self.assertNear(auc, keras_auc, 0.01)

    def test_l1_increases_classifier_sparsity(self):
        train_path, test_path = self.write_libsvm_files()
        arguments = ["--train", train_path, "--test", test_path]
        arguments += ["--batch-size", 256, "--learning-rate", 0.5]
        zero_percentages = {}
        for l1 in (0, 1):
            output = processes.run_module("examples.classifier", *arguments, "--l1", l1)
            (auc, zero_percentages[l1], *_), _ = parse_report(output)
            self.assertGreater(auc, 0.98)
        self.assertGreater(zero_percentages[1], zero_percentages[0] + 20)

    def test_recommender_auc_matches_keras(self):
        output = run_example("recommender", "--steps", 60, "--rows", 5000)
        (auc, _), (keras_auc, _) = parse_report(output)
        self.assertGreater(auc, 0.8)  # A linear model of the true factors reaches only 0.78.
        self.assertNear(auc, keras_auc, 0.01)

    def test_daily_dynamic_table_has_higher_auc_than_hashed_table(self):
        output = run_example("daily", "--days", 3, "--steps", 30, "--items", 500)
        _, last_day = parse_report(output)
        _, key_count, changed_key_count, auc, megabytes, hashed_auc, hashed_megabytes = last_day
        self.assertLess(changed_key_count, key_count)
        self.assertLessEqual(key_count, 4 * 500)
        self.assertGreater(auc, hashed_auc)
        self.assertLessEqual(megabytes, hashed_megabytes)

    def test_parameter_server_losses_match_embedding_lookup_sparse(self):
        # Runs in a new interpreter, since the servers import the script as their main module.
        script_path = REPOSITORY_ROOT / "examples/parameter_server.py"
        output = processes.run_python(script_path, "--steps", 5, "--rows", 10_000)
        (first_loss, last_loss, _), (*expected_losses, _) = parse_report(output)
        self.assertLess(last_loss, first_loss)
        self.assertAllClose([first_loss, last_loss], expected_losses, atol=2e-5)
