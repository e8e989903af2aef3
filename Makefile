.PHONY: run test lint rig soak languages desktop fuzz bench dist
.NOTPARALLEL:

BACKEND ?= namespace

# Builds and starts a gateway. DATA_DIR= and LISTEN= move it; ARGS= goes to `simmer serve`.
run:
	@DATA_DIR="$(DATA_DIR)" LISTEN="$(LISTEN)" scripts/run --backend $(BACKEND) $(ARGS)

test:
	@scripts/test

lint:
	@scripts/lint

# Only the emulated Firecracker host. ARGS= filters the tests.
rig:
	@tests/rig/run $(ARGS)

SANDBOXES ?= 100000
KILLS ?= 200
SEED ?= 1
soak:
	@scripts/soak $(BACKEND) $(SANDBOXES) $(KILLS) $(SEED)

# Every shipped language, on 2 GB of toolchains.
languages:
	@scripts/assets judge
	@SIMMER_TEST_JUDGE_ROOTFS=$(CURDIR)/target/test-assets/judge-rootfs scripts/conformance namespace judge::languages

# The desktop, and the kernels for TypeScript, R and Java, on 3 GB of packages.
desktop:
	@SIMMER_TEST_BACKEND=$(BACKEND) scripts/sdk --large

# ARGS= is the seconds for each parser, and then which.
fuzz:
	@scripts/fuzz $(ARGS)

bench:
	@scripts/bench $(ARGS)

# A tarball and a Debian package, in target/dist.
dist:
	@scripts/dist
