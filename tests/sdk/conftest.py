import e2b
import pytest
import superserve
from internet import ADDRESS, AUTHORITY_FILE, Internet

from gateway import BACKEND, LARGE, SETTINGS, Gateway


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not LARGE:
        pytest.skip("THE DESKTOP AND THE OTHER KERNELS ARE NOT TESTED: run `make desktop`")
    if (mark := item.get_closest_marker("linux")) and BACKEND == "gvisor":
        pytest.skip(f"GVISOR HAS NO {mark.args[0]}")


@pytest.fixture(scope="session", autouse=True)
def gateway():
    egress = f'[egress]\nopen = ["{ADDRESS}"]\nca_certificates = ["{AUTHORITY_FILE}"]'
    gateway = Gateway(settings=SETTINGS + egress)
    gateway.start()
    try:
        gateway.need_template("base")
        yield gateway
    finally:
        gateway.destroy()


@pytest.fixture(autouse=True)
def leave_no_sandbox(gateway):
    yield
    for sandbox in gateway.call("GET", "/sandboxes"):
        gateway.api.delete(f"/sandboxes/{sandbox['id']}")


@pytest.fixture
def interpreter_template(gateway):
    gateway.need_template("code-interpreter")


@pytest.fixture
def internet():
    with Internet() as server:
        yield server
        server.shutdown()


@pytest.fixture
def box():
    """An E2B sandbox."""
    return e2b.Sandbox.create(timeout=1800)


@pytest.fixture
def served():
    """A Superserve sandbox."""
    return superserve.Sandbox.create(name="test")
