# A thin front for CMake. `make run` takes MODEL=..., PROMPT=... and OPTIONS=... for `gander run`.
BUILD ?= build
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
VENV := .venv
MAKEFLAGS += --no-print-directory

# A prompt is text: neither make nor the shell may expand it.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

# $(call compile,FOLDER,CMAKE OPTIONS)
compile = cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) >/dev/null && \
	cmake --build $(1) -j $(JOBS) >&2
TESTING := -DGANDER_TESTS=ON -DGANDER_WERROR=ON
CORE_ONLY := -DGANDER_HUB=OFF -DGANDER_GPU=OFF
SANITIZING := -DCMAKE_C_COMPILER=clang -DGANDER_SANITIZE=ON
CTEST = ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
# A worker keeps to whole runs of tests, so that few fixtures are made twice. Each has one core, on
# which NumPy's threads would only spin.
PYTEST = OPENBLAS_NUM_THREADS=1 $(VENV)/bin/pytest -q -n $(JOBS) --dist worksteal
# A Node.js that is not Debian's must be told where Debian keeps ESLint's modules.
ESLINT = NODE_PATH=/usr/share/nodejs eslint
C_FILES = $(shell find include src server cli examples tests -name '*.[ch]' -o -name '*.cu*' -o -name '*.cpp')

.PHONY: all gpu-check run install wheel test test-extended test-full test-extras test-programs
.PHONY: lint format test-sanitized test-threads test-arm test-vulkan fuzz clean

all:
	@scripts/need-packages build
	@$(call compile,$(BUILD))

run: all
	@scripts/first-run $(BUILD)/gander $(OPTIONS)

# DESTDIR stages the files elsewhere. Without it, the system's loader must learn of the library.
install:
	@scripts/need-packages build
	@$(call compile,$(BUILD),-DCMAKE_INSTALL_PREFIX:PATH="$(PREFIX)")
	@cmake --install $(BUILD)
	@[ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || PATH="$$PATH:/sbin" ldconfig

wheel: $(VENV)/installed
	@scripts/need-packages build
	$(VENV)/bin/python scripts/make_wheel.py dist

$(VENV)/installed: tests/requirements.txt
$(VENV)-extras/installed: tests/requirements-extras.txt
$(VENV)/installed $(VENV)-extras/installed:
	@scripts/need-packages python
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	@touch $@

test-programs:
	@$(call compile,$(BUILD),$(TESTING))

# For a newcomer: it is quick, and needs little more than the build does. pip works meanwhile.
test:
	@scripts/need-packages build test python
	@$(MAKE) -j 2 $(VENV)/installed test-programs
	$(CTEST) $(BUILD) -LE extended
	GANDER=$(BUILD)/gander $(PYTEST) -m 'not extended and not slow'

# What `make test` leaves out: whatever needs a browser, a shell or a GPU's tools, and long sweeps.
test-extended: $(VENV)/installed
	@scripts/need-packages build test extended
	@$(call compile,$(BUILD),$(TESTING) -DGANDER_CUDA=ON) --target all cuda_emulation
	$(CTEST) $(BUILD) -C Emulated -L extended
	GANDER=$(BUILD)/gander $(PYTEST) -m 'extended and not slow' --ignore $(NEWER_VULKAN_TESTS)

# Checks and times each GPU that is here, or DEVICE=..., and prints a report for a bug.
gpu-check:
	@scripts/need-packages build test
	@cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DGANDER_TESTS=ON >/dev/null
	@cmake --build $(BUILD) -j $(JOBS) --target gpu_check_programs >&2
	@scripts/gpu-check $(BUILD) $(DEVICE)

# What takes too long for every change.
test-full: test test-extended test-extras test-vulkan
	@scripts/need-packages clang
	GANDER=$(BUILD)/gander NEWER_VULKAN="$(NEWER_VULKAN)" $(PYTEST) -m slow
	@$(MAKE) test-sanitized EMULATION=cuda_emulation LONG_PROGRAMS=none LONG_SUITES= \
		LONG_TESTS=nothing_at_all
	GANDER=$(BUILD)-sanitized/gander GANDER_SANITIZED=1 $(PYTEST) -m slow \
		tests/python/gpu/test_cuda.py -k all_kernels

# Against PyTorch, TransformerLens and Ray, which are several gigabytes to install.
test-extras: all $(VENV)-extras/installed
	GANDER=$(BUILD)/gander $(VENV)-extras/bin/pytest -q -m slow tests/python/extras

# Sweeps and real weights are left to `make test-full`: here they take many times as long.
LONG_PROGRAMS := _matrix$$
LONG_SUITES := convert cuda deepseek dummy layouts qwen real_models rwkv vulkan vulkan_compiler
LONG_TESTS := smollm
EMULATION := cuda_emulator_tests
# With clang, since GCC does not report an offset that is added to NULL.
test-sanitized: $(VENV)/installed
	@scripts/need-packages build test extended clang
	@$(call compile,$(BUILD)-sanitized,$(TESTING) $(SANITIZING) -DCMAKE_CXX_COMPILER=clang++ \
		-DGANDER_CUDA=OFF) --target all $(EMULATION)
	$(CTEST) $(BUILD)-sanitized -C Emulated -E '$(LONG_PROGRAMS)'
	GANDER=$(BUILD)-sanitized/gander GANDER_SANITIZED=1 $(PYTEST) \
		$(LONG_SUITES:%=--ignore-glob='*/test_%.py') -k 'not $(LONG_TESTS)'

# Only what has threads of its own, under ThreadSanitizer.
test-threads: export TSAN_OPTIONS := halt_on_error=1
test-threads: $(VENV)/installed
	@scripts/need-packages build test
	@$(call compile,$(BUILD)-threads,$(TESTING) -DGANDER_SANITIZE_THREADS=ON $(CORE_ONLY)) \
		--target gander_cli test_scheduler_stress
	$(CTEST) $(BUILD)-threads -R test_scheduler_stress
	GANDER=$(BUILD)-threads/gander GANDER_SANITIZED=1 $(PYTEST) \
		tests/python/server/test_serve_threads.py tests/python/server/test_serve_clients.py \
		tests/python/server/test_serve_models.py

# Ten minutes of CPU for each target, unless FUZZ says otherwise: FUZZ="jinja gguf --seconds 60".
fuzz: all $(VENV)/installed
	@scripts/need-packages test clang
	@$(call compile,$(BUILD)-fuzz,$(SANITIZING) $(CORE_ONLY) -DGANDER_TESTS=ON -DGANDER_FUZZ=ON) \
		--target fuzzers
	PYTHONPATH=tests/python:tests/python/chat $(VENV)/bin/python tests/fuzz/campaign.py \
		--gander $(BUILD)/gander --fuzzers $(BUILD)-fuzz/tests/fuzz \
		--work $(BUILD)-fuzz/work $(FUZZ)

# Builds the Vulkan module again with conda-forge's compiler, and tests it on that driver and layer.
NEWER_VULKAN = $(abspath $(BUILD)-vulkan)
NEWER_VULKAN_TESTS := tests/python/gpu/test_vulkan_newer.py
test-vulkan: $(VENV)/installed
	@scripts/need-packages build test extended
	@$(call compile,$(BUILD),$(TESTING))
	@scripts/need-newer-vulkan "$(NEWER_VULKAN)/tools"
	@[ ! -e "$(NEWER_VULKAN)/tools/installed" ] || { $(call compile,"$(NEWER_VULKAN)", \
		-DGANDER_GLSLC="$(NEWER_VULKAN)/tools/bin/glslc") --target gander_vulkan; }
	GANDER=$(BUILD)/gander NEWER_VULKAN="$(NEWER_VULKAN)" $(PYTEST) $(NEWER_VULKAN_TESTS)

# SVE and pointer authentication only slow qemu down. The last processor has no dot-product
# instructions, and must get the portable kernels.
test-arm:
	@scripts/need-packages build arm
	@$(call compile,$(BUILD)-arm,$(TESTING) -DGANDER_KERNELS_ONLY=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_EXE_LINKER_FLAGS=-static)
	printf -- '-cpu %s $(BUILD)-arm/tests/kernels/check_kernels%s\n' cortex-a53 '' \
		neoverse-n1 ' neon' max,sve=off,pauth=off ' i8mm' | xargs -t -L 1 -P $(JOBS) qemu-aarch64

# clang-tidy gets one file at a time, since version 14 mixes up their va_lists. It needs only the
# generated sources, in a folder of its own, so that it can run beside another target.
lint: $(VENV)/installed
	@scripts/need-packages build test extended lint
	@$(call compile,$(BUILD)-lint,$(TESTING) -DGANDER_CUDA=OFF) --target vulkan_shaders
	@clang-format --dry-run --Werror $(C_FILES)
	@sed -n 's/^ *"file": "\(.*\)",\?$$/\1/p' $(BUILD)-lint/compile_commands.json | \
		xargs -d '\n' -n 1 -P $(JOBS) clang-tidy --quiet -p $(BUILD)-lint \
		--extra-arg=-fno-caret-diagnostics
	$(ESLINT) --max-warnings 0 --ignore-pattern '!.eslintrc.js' .eslintrc.js server cli
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

format: $(VENV)/installed
	@scripts/need-packages lint
	@clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format

clean:
	rm -rf dist $(BUILD) $(addprefix $(BUILD)-,arm fuzz lint sanitized threads vulkan)
