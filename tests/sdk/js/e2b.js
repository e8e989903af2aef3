const assert = require("node:assert/strict");
const { after, before, test } = require("node:test");
const { Sandbox, Template } = require("@e2b/code-interpreter");

const emulated =
  process.env.SIMMER_TEST_EMULATED && "SKIPPED: a build takes minutes under emulation";
let box;
before(
  async () =>
    (box = await Sandbox.create("base", { metadata: { "a b": "c&d" }, timeoutMs: 3_600_000 })),
);
after(() => box.kill());

test("commands run, take input, and are joined again after a pause", async () => {
  assert.equal(
    (await box.commands.run("echo $A; id -un", { envs: { A: "é" } })).stdout,
    "é\nuser\n",
  );
  await assert.rejects(box.commands.run("exit 3"), { name: "CommandExitError", exitCode: 3 });
  await assert.rejects(box.commands.run("true", { cwd: "/nowhere" }), /nowhere/);
  const cat = await box.commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  await cat.disconnect();
  assert.ok(await box.pause());
  assert.equal(await box.isRunning(), false);
  await box.connect({ timeoutMs: 3_600_000 });
  assert.deepEqual(
    (await box.commands.list()).map(({ pid }) => pid),
    [cat.pid],
  );
  const joined = await box.commands.connect(cat.pid);
  await box.commands.sendStdin(cat.pid, "back");
  await box.commands.closeStdin(cat.pid);
  assert.equal((await joined.wait()).stdout, "back");
  assert.equal(await box.commands.kill(cat.pid), false);
});

test("a terminal echoes", async () => {
  let shown = "";
  const onData = (data) => (shown += Buffer.from(data));
  const terminal = await box.pty.create({ cols: 80, rows: 24, onData });
  await box.pty.resize(terminal.pid, { cols: 99, rows: 31 });
  await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(shown, /31 99/);
});

test("files are written, watched, listed and signed for", async () => {
  await box.files.makeDir("w");
  const { promise: seen, resolve } = Promise.withResolvers();
  const watch = await box.files.watchDir("w", resolve);
  await box.files.write([
    { path: "w/a", data: "1" },
    { path: 'w/é "b"', data: "22" },
  ]);
  await box.files.write("w/zipped", "333", { gzip: true });
  assert.equal((await seen).name, "a");
  await watch.stop();
  const listed = (await box.files.list("w")).map(({ name, size }) => [name, size]);
  assert.deepEqual(listed, [
    ["a", 1],
    ["zipped", 3],
    ['é "b"', 2],
  ]);
  await box.files.rename("w/a", "w/moved");
  assert.equal(await box.files.exists("w/a"), false);
  await assert.rejects(box.files.read("w/a"), { name: "FileNotFoundError" });
  const url = await box.downloadUrl("w/moved", { useSignatureExpiration: 3600 });
  assert.equal(await (await fetch(url)).text(), "1");
});

test("code keeps its state in a context", async () => {
  const context = await box.createCodeContext({ language: "bash", cwd: "/tmp" });
  await box.runCode("n=41", { context });
  assert.deepEqual((await box.runCode("echo $((n + 1)) $PWD", { context })).logs.stdout, [
    "42 /tmp\n",
  ]);
  await box.removeCodeContext(context);
  const left = (await box.listCodeContexts()).map(({ id }) => id);
  assert.deepEqual(left, ["python", "javascript"]);
  assert.equal((await box.runCode("6 * 7")).text, "42");
});

test("sandboxes are listed, measured, forked and killed", async () => {
  const [listed] = await Sandbox.list({
    query: { metadata: { "a b": "c&d" }, state: ["running", "paused"] },
  }).nextItems();
  assert.equal(listed.sandboxId, box.sandboxId);
  assert.ok((await box.getMetrics()).at(-1).memUsed > 0);
  const [fork] = await box.fork();
  assert.equal(await fork.files.read("w/moved"), "1");
  await fork.kill();
  await assert.rejects(fork.commands.run("true"), /was not found/);
  await assert.rejects(Sandbox.getInfo(fork.sandboxId), { name: "SandboxNotFoundError" });
});

test("a template is built", { skip: emulated }, async () => {
  const recipe = Template({ fileContextPath: __dirname })
    .fromTemplate("base")
    .copy("e2b.js", "/srv/")
    .runCmd("id -un >who");
  await Template.build(recipe, "from-node", { cpuCount: 1, memoryMB: 256 });
  const made = await Sandbox.create("from-node");
  assert.equal((await made.commands.run("cat who; ls /srv")).stdout, "user\ne2b.js\n");
  await made.kill();
});
