"""Rules, secrets and ports, through each SDK."""

import json
import os

import e2b
import httpx
import pytest
import superserve
from e2b_code_interpreter import Sandbox as Interpreter
from internet import AUTHORITY, AUTHORITY_FILE, NAMES, add_host, reachable
from superserve import NetworkConfig, Provider, Secret

from gateway import HERE, SCRATCH, Gateway, python, run, until

API, OTHER = NAMES
SERVER = "exec python3 -m http.server 3000 --bind 127.0.0.1 --directory /etc"


def fetch(url, **headers):
    """As a browser does, which finds every name under localhost on the loopback."""
    url = httpx.URL(url)
    return httpx.get(
        url.copy_with(host="127.0.0.1"), headers={"Host": url.netloc.decode(), **headers}
    )


def test_e2b_rules_apply_and_are_replaced(internet):
    assert reachable(e2b.Sandbox.create().commands.run) == NAMES
    assert reachable(e2b.Sandbox.create(allow_internet_access=False).commands.run) == []
    box = e2b.Sandbox.create(network={"allow_out": [API], "deny_out": [e2b.ALL_TRAFFIC]})
    assert reachable(box.commands.run) == [API]
    box.pause()
    box.update_network({"deny_out": [API]})
    with pytest.raises(e2b.SandboxException, match="400.*not a rule"):
        box.update_network({"allow_out": ["not a rule"]})
    assert box.get_info().network == {
        "allow_out": [],
        "deny_out": [API],
        "allow_public_traffic": True,
    }
    assert reachable(box.connect().commands.run) == [OTHER]
    box.update_network({})
    assert reachable(box.commands.run) == NAMES
    for option in (
        {"egress_proxy": {"address": "proxy.test:1080"}},
        {"dns_servers": ["1.1.1.1"]},
        {"https_ports": [3000]},
        {"expose_localhost_ports": False},
    ):
        with pytest.raises(e2b.SandboxException, match="501"):
            e2b.Sandbox.create(network=option)


@pytest.mark.parametrize("public", [True, False])
def test_an_e2b_sandbox_has_every_port_open(public):
    lifecycle = {"on_timeout": "pause", "auto_resume": public}
    box = e2b.Sandbox.create(network={"allow_public_traffic": public}, lifecycle=lifecycle)
    box.commands.run(SERVER, background=True).disconnect()
    url = f"http://{box.get_host(3000)}/passwd"
    token = {} if public else {"e2b-traffic-access-token": box.traffic_access_token}
    assert until(lambda: "root:" in fetch(url, **token).text)
    assert fetch(url, **{"e2b-traffic-access-token": "wrong"}).status_code == (
        200 if public else 403
    )
    box.pause()
    assert fetch(url, **token).status_code == (200 if public else 409)


def test_no_call_opens_a_guarded_port_of_an_e2b_sandbox(gateway):
    spec = {"from": "template:base", "steps": [{"env": {"key": "DISPLAY", "value": ":0"}}]}
    gateway.call("POST", "/templates", {"name": "screen", "build_spec": spec}, 202)
    until(lambda: gateway.call("GET", "/templates/screen")["status"] == "ready")
    box = e2b.Sandbox.create("screen")
    assert fetch(f"http://{box.get_host(6080)}/").status_code == 403
    ports = f"/sandboxes/{box.sandbox_id}/preview-ports"
    old = gateway.call("POST", f"{ports}/6080/token", {})["token"]
    gateway.call("POST", f"{ports}/6080/token/rotate")
    assert fetch(f"http://{box.get_host(6080)}/?superserve_preview_token={old}").status_code == 401
    gateway.call("POST", ports, {"port": 3000, "access": "private"})
    gateway.call("DELETE", f"{ports}/3000", None, 409)


def test_a_previews_host_can_be_masked():
    box = e2b.Sandbox.create(network={"mask_request_host": "app.test:${PORT}"})
    echo = "import socket; c = socket.create_server(('', 3000)).accept()[0]; "
    echo += "c.sendall(b'HTTP/1.0 200 OK\\n\\n' + c.recv(9999))"
    box.commands.run(f'python3 -c "{echo}"', background=True).disconnect()
    assert until(lambda: "host: app.test:3000" in fetch(f"http://{box.get_host(3000)}/").text)


def test_e2b_works_by_host_names_over_tls():
    issued = AUTHORITY.issue_cert("*.sandbox.test")
    issued.private_key_and_cert_chain_pem.write_to_path(pem := SCRATCH / "sandbox.pem")
    settings = f"""
        preview_domain = "sandbox.test"
        tls = {{ certificate = "{pem}", key = "{pem}" }}
        templates.host = {{ min = 0 }}
    """
    gateway = Gateway("by-name", "https://127.0.0.1:8443", settings)
    gateway.start()
    environment = {name: value for name, value in os.environ.items() if "_URL" not in name}
    environment |= {"E2B_DOMAIN": "sandbox.test:8443", "SSL_CERT_FILE": str(AUTHORITY_FILE)}
    try:
        # In place of a wildcard DNS record. The SDK reads the names once, hence two processes.
        add_host("api.sandbox.test")
        create = "import e2b; print(e2b.Sandbox.create('host').sandbox_id, end='')"
        made = run(python("current"), "-c", create, env=environment).stdout
        add_host(f"49983-{made}.sandbox.test 49999-{made}.sandbox.test")
        output = run(python("current"), HERE / "by_host_name.py", made, env=environment).stdout
    finally:
        gateway.destroy()
    assert json.loads(output) == ["user\n", "42", "kept", 2]


def test_superserve_rules_are_logged(internet):
    box = superserve.Sandbox.create(name="x", network=NetworkConfig(allow_out=[API]))
    assert reachable(box.commands.run) == [API]
    assert until(lambda: box.get_network_log(verdict="blocked").events)[0].host == OTHER
    [allowed] = until(lambda: box.get_network_log(verdict="allowed").events)
    assert (allowed.host, allowed.dst_port) == (API, 443)
    first = box.get_network_log(limit=1)
    assert box.get_network_log(before=first.next_cursor).events[0].id < first.events[0].id
    box.update(network=NetworkConfig(deny_out=["0.0.0.0/0"]))
    assert reachable(box.commands.run) == [] and box.get_info().network.deny_out == ["0.0.0.0/0"]


def test_a_secret_is_swapped_in_for_commands_and_cells(internet):
    assert "anthropic" in [provider.name for provider in Provider.list()]
    secret = Secret.create(name="key", value="first", hosts=[API], auth={"type": "bearer"})
    box = superserve.Sandbox.create(name="user", secrets={"KEY": "key"})
    call = f'echo "$KEY"; curl -s https://{API}/path -H "Authorization: Bearer $KEY"'
    assert "first" not in box.commands.run(call).stdout
    assert internet.seen[-1].headers["Authorization"] == "Bearer first"

    Secret.get("key").rotate("second")
    Interpreter.connect(box.id).run_code(call, "bash")
    assert internet.seen[-1].headers["Authorization"] == "Bearer second"
    assert until(secret.get_audit)[0].path == "/path"
    assert [(use.sandbox_id, use.env_key) for use in secret.get_sandboxes()] == [(box.id, "KEY")]
    assert secret.get_info().hosts == [API] and "key" in [each.name for each in Secret.list()]

    box.detach_secret("KEY")
    box.attach_secret("MOVED", "key")
    assert box.commands.run("echo ${KEY-gone} ${MOVED+set}").stdout == "gone set\n"
    secret.delete()
    Secret.delete_by_name("key")
    assert box.get_info().secrets[0].revoked


def test_superserve_previews(served):
    served.commands.run(f"({SERVER}) &")
    url = served.get_preview_url(3000) + "/passwd"
    assert fetch(url).status_code == 404
    assert served.publish_preview_port(3000).access == "public"
    assert until(lambda: "root:" in fetch(url).text)
    served.publish_preview_port(3000, access="private")
    assert [port.access for port in served.list_preview_ports().ports] == ["private"]
    token = served.get_preview_token(3000)
    assert [fetch(url).status_code, fetch(url, **{token.header: token.token}).status_code] == [
        401,
        200,
    ]
    assert fetch(served.get_signed_preview_url(3000)).status_code == 302
    served.rotate_preview_token(3000)
    assert fetch(url, **{token.header: token.token}).status_code == 401
    served.unpublish_preview_port(3000)
    assert fetch(url).status_code == 404
