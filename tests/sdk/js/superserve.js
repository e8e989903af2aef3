const assert = require("node:assert/strict");
const { after, before, test } = require("node:test");
const { NotFoundError, Sandbox, Secret, Template } = require("@superserve/sdk");

const emulated =
  process.env.SIMMER_TEST_EMULATED && "SKIPPED: a build takes minutes under emulation";
let box;
before(async () => (box = await Sandbox.create({ name: "js", envVars: { A: "é" } })));
after(() => box.kill());

test("commands are buffered, streamed and spawned", async () => {
  assert.equal((await box.commands.run("echo $A")).stdout, "é\n");
  let streamed = "";
  const { exitCode } = await box.commands.run("echo a; exit 3", {
    onStdout: (text) => (streamed += text),
  });
  assert.deepEqual([streamed, exitCode], ["a\n", 3]);
  const cat = await box.commands.spawn("cat");
  cat.stdin.write("sent");
  cat.stdin.close();
  assert.equal((await cat.wait()).stdout, "sent");
});

test("files outlast a pause", async () => {
  await box.files.write("/srv/out/note", "kept");
  await box.pause();
  assert.equal((await box.getInfo()).status, "paused");
  await box.resume();
  assert.equal(await (await Sandbox.connect(box.id)).files.readText("/srv/out/note"), "kept");
  assert.match(
    Buffer.from(await box.files.downloadDir("/srv/out")).toString("latin1"),
    /^PK.*out\/note/s,
  );
  await assert.rejects(box.files.read("/nowhere"), NotFoundError);
});

test("metadata finds a sandbox", async () => {
  await box.update({ metadata: { from: "node" } });
  assert.deepEqual(
    (await Sandbox.list({ metadata: { from: "node" } })).map(({ id }) => id),
    [box.id],
  );
});

test("a secret is bound, and the network is logged", async () => {
  const secret = await Secret.create({ name: "from-node", value: "real", provider: "anthropic" });
  await box.attachSecret("KEY", "from-node");
  await box.update({ network: { denyOut: ["0.0.0.0/0"] } });
  assert.match(
    (await box.commands.run("getent hosts denied.test; echo $KEY")).stdout,
    /^(?!real)\S+\n$/,
  );
  while (!(await box.getNetworkLog()).events.some(({ host }) => host === "denied.test"));
  await secret.delete();
});

test("a template is built", { skip: emulated }, async () => {
  const template = await Template.create({
    name: "from-node-too",
    from: "template:base",
    steps: [{ run: "touch /built" }],
  });
  assert.equal((await template.waitUntilReady({ pollIntervalMs: 50 })).status, "ready");
  await template.delete();
});
