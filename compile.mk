# The compile recipe, for both make and pip: make -f compile.mk PYTHON=... [OUT=...] [BUILD=...]
# PYTHON must have TensorFlow and pybind11.
PYTHON ?= python3
OUT ?= tf_sparse_ops
BUILD ?= build/objects

.DELETE_ON_ERROR:
.PHONY: all
all:

# Importing TensorFlow takes seconds, so what it says is kept until the environment changes. That
# is known by a checksum, since make cannot name a file whose path has a space.
LOCATE := import importlib.util as u, os; p = u.find_spec('tensorflow').origin; print(p, os.stat(p).st_mtime)
SITE := $(firstword $(shell "$(PYTHON)" -c "$(LOCATE)" | cksum))
-include $(BUILD)/environment.mk
$(BUILD)/environment.mk: tools/build_flags.py $(if $(filter $(SITE),$(KNOWN_SITE)),,stale)
	@mkdir -p $(@D)
	"$(PYTHON)" $< > $@
	@echo 'KNOWN_SITE := $(SITE)' >> $@
.PHONY: stale

HIGHWAY_INCLUDE ?= $(TF_INCLUDE)/external/highway
# Multiplies and adds are fused only where the code says so, whatever the compiler inlines.
FLAGS := -std=c++17 -O2 -fPIC -fvisibility=hidden -ftree-vectorize -fno-math-errno -ffp-contract=off -DNDEBUG \
  -I. -isystem $(TF_INCLUDE) -isystem $(HIGHWAY_INCLUDE) $(TF_DEFINES) $(CXXFLAGS)

# Parsing TensorFlow's headers takes longer than compiling most files that include them, so those
# files are compiled in two unity files. File-private names must be distinct within each of them.
# The core's files are compiled one by one, because Highway includes a SIMD source in itself.
UNITY_kernels := $(sort $(wildcard cc/kernels/*.cc cc/kernels/*/*.cc))
UNITY_ops := $(sort $(wildcard cc/ops/*.cc cc/accelerate/*.cc))
UNITY_OBJECTS := $(BUILD)/unity/kernels.o $(BUILD)/unity/ops.o
CORE_SOURCES := $(wildcard cc/core/*/*.cc)
EXPORTS := cc/exports.lds

# SCHEDULE_MODEL=1 adds the schedule simulator, for benchmarks. Give it its own BUILD and OUT.
ifeq ($(SCHEDULE_MODEL),1)
FLAGS += -DTSO_SCHEDULE_MODEL
CORE_SOURCES += cc/schedule_model/schedule_model.cc
UNITY_ops += cc/schedule_model/kernel_simulation.cc
EXPORTS := cc/schedule_model/exports.lds
endif

CORE_OBJECTS := $(CORE_SOURCES:%.cc=$(BUILD)/%.o)
UPDATE_OBJECTS := $(filter $(BUILD)/cc/core/optimizers/update%,$(CORE_OBJECTS))
# The slowest files come first, so that a parallel build ends with short jobs.
OBJECTS := $(UPDATE_OBJECTS) $(UNITY_OBJECTS) $(filter-out $(UPDATE_OBJECTS),$(CORE_OBJECTS))
BINDINGS := $(BUILD)/cc/bindings/bindings.o

all: $(OUT)/libtf_sparse_ops.so $(OUT)/_bindings$(PYTHON_SUFFIX)

$(OUT)/libtf_sparse_ops.so: $(OBJECTS) $(EXPORTS)
	@mkdir -p $(@D)
	$(CXX) -shared $(OBJECTS) $(TF_LIBS) -Wl,--version-script=$(EXPORTS) $(LDFLAGS) -o $@

$(OUT)/_bindings$(PYTHON_SUFFIX): $(BINDINGS)
	@mkdir -p $(@D)
	$(CXX) -shared $< $(TF_LIBS) $(LDFLAGS) -o $@

# Tests of the core. unique_strings.o would need Abseil's library.
CORE := $(filter-out %/unique_strings.o,$(CORE_OBJECTS))
CHECKS := $(patsubst %.cc,$(BUILD)/%.o,$(wildcard tests/cc/*.cc))
$(BUILD)/core_check: $(CHECKS) $(CORE)
	$(CXX) $^ -pthread $(DISPATCH_LIBS) $(LDFLAGS) -o $@
# Highway's run-time dispatch is in TensorFlow's library. A build for one SIMD target needs none.
ifeq ($(findstring HWY_COMPILE_ONLY_STATIC,$(CXXFLAGS)),)
DISPATCH_LIBS := $(TF_LIBS) -Wl,-rpath,$(TF_INCLUDE)/..
endif

# The bindings use this pybind11 rather than TensorFlow's copy.
$(BINDINGS): FLAGS := $(PYTHON_INCLUDES) $(FLAGS) -DTSO_TENSORFLOW_VERSION='"$(TF_VERSION)"'
# The update rules are by far the slowest file to compile, so a build may give them flags of their own.
$(UPDATE_OBJECTS): FLAGS += $(RULE_FLAGS)

# Not -MMD, which omits the project's headers that Highway's headers include.
define COMPILE
@mkdir -p $(@D)
@echo "$(CXX) $<"
@$(CXX) $(FLAGS) -MD -MP -c $< -o $@
endef
$(BUILD)/%.o: %.cc $(BUILD)/environment.mk $(BUILD)/command
	$(COMPILE)
$(UNITY_OBJECTS): %.o: %.cc $(BUILD)/environment.mk $(BUILD)/command
	$(COMPILE)

# Rewritten only when its list of sources changes.
PRINT_INCLUDES = printf '\043include "%s"\n' $(UNITY_$*)
$(UNITY_OBJECTS:.o=.cc): $(BUILD)/unity/%.cc: stale
	@mkdir -p $(@D)
	@$(PRINT_INCLUDES) | cmp -s - $@ || $(PRINT_INCLUDES) > $@

# Rewritten only when the compiler or its flags change, which then rebuilds everything.
COMMAND := $(subst ',,$(CXX) $(FLAGS))
$(BUILD)/command: stale
	@echo '$(COMMAND)' | cmp -s - $@ || echo '$(COMMAND)' > $@

-include $(OBJECTS:.o=.d) $(BINDINGS:.o=.d) $(CHECKS:.o=.d)
