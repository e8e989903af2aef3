import e2b
import pytest
from e2b import Sandbox, Secret
from internet import NAMES

from gateway import SCRATCH

API, OTHER = NAMES


def rules(by_host):
    return {"rules": {host: [{"transform": {"headers": it}}] for host, it in by_host.items()}}


def test_a_rule_sets_headers_from_secrets_that_the_sandbox_never_sees(internet):
    internet.answer = lambda request: request.reply(request.headers["Token"])
    made = Secret.create("Token", "first", {"team": "a"})
    assert (made.name, made.version, Secret.exists("TOKEN")) == ("token", 1, True)
    exact = {"Token": f"Bearer {Secret.fill('token')}", "Plain": "a-literal-value"}
    box = Sandbox.create(network=rules({API: exact, "*.example.test": {"Wild": "card"}}))

    def sent(host):
        shown = box.commands.run(f"curl -s https://{host} -H 'Token: own'").stdout
        return shown, [internet.seen[-1].headers[name] for name in ("Token", "Plain", "Wild")]

    shown, headers = sent(API)
    assert headers == ["Bearer first", "a-literal-value", None] and "first" not in shown
    assert sent(OTHER)[1] == ["own", None, "card"]
    assert all(b"a-literal" not in it.read_bytes() for it in SCRATCH.glob("gateway/simmer.db*"))
    assert Secret.update(made.secret_id, "second").version == 2
    assert sent(API)[1][0] == "Bearer second"
    assert Secret.get_info("token").metadata == {"team": "a"}
    assert "token" in [it.name for it in Secret.list().next_items()]
    assert Secret.destroy("token") and not Secret.destroy("token")
    assert sent(API)[1] == [None, "a-literal-value", None]
    box.update_network({})
    assert sent(API)[1] == ["own", None, None]

    box.update_network({"deny_out": [API], **rules({API: exact})})
    assert box.commands.run(f"curl -s https://{API}; true").stdout == ""
    many = {API: {"A": Secret.fill("token") * 17}}
    for wrong in [{"*": {"A": "b"}}, {API: {"Host": "b"}}, {API: {"A": "b\nC: d"}}, many]:
        with pytest.raises(e2b.SandboxException, match="400"):
            box.update_network(rules(wrong))


def test_a_secret_goes_only_where_it_may(gateway, internet):
    random = Secret.fill(Secret.create("random", "hidden", randomized_placeholder=True))
    bound = {"name": "bound", "value": "kept", "hosts": [OTHER], "auth": {"type": "bearer"}}
    gateway.call("POST", "/secrets", bound, 201)
    headers = {"A": random, "B": Secret.fill("random"), "C": Secret.fill("bound")}
    box = Sandbox.create(network=rules({API: headers}))
    for given, expected in [(random, "hidden"), ("other", None)]:
        box.commands.run(f"curl -s https://{API} -H 'A: {given}'")
        assert [internet.seen[-1].headers[name] for name in "ABC"] == [expected, None, None]
    assert Secret.destroy("random") and Secret.destroy("bound")
