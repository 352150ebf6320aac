# Each target sets up what it needs, in .venv.
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= $(shell nproc)
CC_FILES = $(shell find cc tests -name '*.cc' -o -name '*.h')
COMPILE = $(MAKE) --no-print-directory -j$(JOBS) -f compile.mk PYTHON=$(BIN)/python
# Copies the package without its libraries, and the files $(2), to build/$(1)/tree.
copy_package = rm -rf build/$(1)/tree && mkdir -p build/$(1)/tree && \
  cp -r tf_sparse_ops $(2) build/$(1)/tree && rm -f build/$(1)/tree/tf_sparse_ops/*.so
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: library demo test test-quick bench docs sanitize portability wheel lint format clean

library: $(VENV)/.dev
	@$(COMPILE)

demo: library
	$(BIN)/python examples/classifier.py

# More workers than cores, because many tests wait for other processes.
test: library
	@$(COMPILE) build/objects/core_check
	build/objects/core_check
	$(BIN)/python -m pytest -n 4 $(ARGS)

test-quick: library
	$(BIN)/python -m pytest -m 'not slow' $(ARGS)

# make bench FILTER=unique runs one suite; ARGS takes the options of benchmarks/__main__.py.
# The modelled cases use a copy of the package whose library has the schedule simulator.
bench: library $(VENV)/.baselines
	$(call copy_package,schedule_model)
	@$(COMPILE) SCHEDULE_MODEL=1 BUILD=build/schedule_model OUT=build/schedule_model/tree/tf_sparse_ops
	$(BIN)/python -m benchmarks $(FILTER) $(ARGS)

docs: library
	$(BIN)/python -m mkdocs build

# The tests of the kernels under AddressSanitizer and UndefinedBehaviorSanitizer, with a copy of the
# package, and then the core under ThreadSanitizer.
# g++ cannot compile Abseil with the null checks, whose faults ASan reports anyway; vptr needs type
# information that TensorFlow hides; and Abseil's tables must keep the layout that TensorFlow has.
ASAN := -fsanitize=address,undefined -fno-sanitize-recover=all -DNDEBUG_SANITIZER \
  -fno-sanitize=vptr,null,nonnull-attribute,returns-nonnull-attribute
# Without these the update rules, whose every vector would get a checked scope, take too long to compile.
ASAN_RULES := -fno-sanitize-address-use-after-scope --param asan-instrumentation-with-call-threshold=0
ONE_TARGET := -DHWY_COMPILE_ONLY_STATIC
NO_AVX512 = $(if $(shell grep -m1 -o avx512vl /proc/cpuinfo),,-DHWY_BROKEN_TARGETS=HWY_AVX3)
# The tests that call the kernels directly. The others spend their time in Keras.
KERNEL_TESTS := tests/ops tests/fuzz tests/embedding/test_{embedding_bag,gradients,max_combiner,quantization}.py \
  tests/common/test_accelerate.py::RandomCallsTest tests/optimizers/test_{gradient_fusion,lazy_regularization}.py \
  tests/dynamic/test_{lookup,admission,concurrency,state_machine,maintenance,table_versions}.py
sanitize: $(VENV)/.dev
	$(call copy_package,asan,tests pyproject.toml)
	$(COMPILE) BUILD=build/asan OUT=build/asan/tree/tf_sparse_ops LDFLAGS='$(ASAN)' \
	  CXXFLAGS='-O1 -g1 $(ASAN) -DTSO_DEBUG $(NO_AVX512)' RULE_FLAGS='$(ASAN_RULES)'
	cd build/asan/tree && PYTHONPATH= KERNELS_ONLY=1 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 "$(abspath $(BIN))/python" -m pytest \
	  --capture=sys $(KERNEL_TESTS)
	$(COMPILE) BUILD=build/tsan build/tsan/core_check LDFLAGS=-fsanitize=thread \
	  CXXFLAGS='-O1 -g1 -fsanitize=thread -DTSO_DEBUG $(ONE_TARGET)'
	setarch -R build/tsan/core_check

# Needs clang++, aarch64-linux-gnu-g++ and qemu-user. The library that clang builds trains a model,
# here and on an emulated CPU that has neither AVX-512 nor AVX2.
portability: $(VENV)/.dev
	$(COMPILE) BUILD=build/aarch64 build/aarch64/core_check CXX=aarch64-linux-gnu-g++ \
	  CXXFLAGS='$(CXXFLAGS) $(ONE_TARGET)' LDFLAGS=-static
	qemu-aarch64 build/aarch64/core_check
	$(call copy_package,clang,tests/smoke.py)
	$(COMPILE) BUILD=build/clang OUT=build/clang/tree/tf_sparse_ops CXX=clang++
	PYTHONPATH= $(BIN)/python build/clang/tree/smoke.py
	PYTHONPATH= qemu-x86_64 -cpu SandyBridge $(BIN)/python build/clang/tree/smoke.py

# Builds an sdist, and from it a manylinux wheel, which then trains a model outside the checkout.
wheel: $(VENV)/.dev
	rm -rf dist build/wheel && $(BIN)/python -m build --no-isolation --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --exclude 'libtensorflow_*' --strip \
	  --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist
	site=$$(mktemp -d) && trap 'rm -rf $$site' EXIT && cp tests/smoke.py $$site && \
	  $(BIN)/python -m pip install --quiet --no-deps --only-binary :all: --target $$site dist/*.whl && \
	  PYTHONPATH= $(BIN)/python $$site/smoke.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CC_FILES)
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CC_FILES)

clean:
	rm -rf build dist *.egg-info tf_sparse_ops/*.so

# The .pth file lets this Python import the checkout from anywhere.
$(VENV)/.dev: pyproject.toml
	"$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev
	pwd > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/tf_sparse_ops.pth"
	@touch $@

# FBGEMM's requirements would replace the pinned PyTorch.
$(VENV)/.baselines: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --group baselines
	$(BIN)/python -m pip install --quiet --no-deps --group fbgemm
	@touch $@

# Recommenders Addons, a baseline that needs an older TensorFlow.
.venv-addons: | $(VENV)/.dev
	"$(PYTHON)" -m venv $@
	$(BIN)/python -m pip --python $@ install --quiet --group addons
