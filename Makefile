.PHONY: run test lint rig soak fuzz bench dist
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

# ARGS= is the seconds for each parser, and then which.
fuzz:
	@scripts/fuzz $(ARGS)

bench:
	@scripts/bench $(ARGS)

# A tarball and a Debian package, in target/dist.
dist:
	@scripts/dist
