const assert = require("node:assert/strict");
const { execFile } = require("node:child_process");
const { promisify } = require("node:util");
const { KEY, api, inBrowser, sh, until } = require("./harness");

inBrowser("code runs, and so does each copied call", async ({ page, click, follow, see, signIn }) => {
  await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await signIn();
  await follow("Playground");
  await page.getByLabel("Code").fill("import sys\nif True:");
  await page.keyboard.type(`\nprint("it's $HOME \\\\ é", 6 * 7)\nsys.exit("to stderr")`);
  await page.keyboard.press("Control+Enter");
  await see("exit 1");
  const expected = "it's $HOME \\ é 42\n";
  assert.equal(await page.locator("[data-stream=stdout]").textContent(), expected);
  assert.equal(await page.locator("[data-stream=stderr]").textContent(), "to stderr\n");
  await see(/sandbox \((warm|cold)\) [\d.]+ (µs|ms|s)/);
  await see(/It used [\d.]+ (µs|ms|s) of CPU, and [\d.]+ MiB/);

  const clients = {
    curl: ["sh", "-c"],
    Python: ["python3", "-c"],
    TypeScript: ["node", "--input-type=module", "-e"],
  };
  for (const [client, [program, ...options]] of Object.entries(clients)) {
    await click(client, page.getByRole("group", { name: "Client" }));
    await click("Copy");
    const snippet = await page.evaluate(() => navigator.clipboard.readText());
    const env = { PATH: process.env.PATH, SIMMER_API_KEY: KEY };
    const { stdout } = await promisify(execFile)(program, [...options, snippet], { env });
    assert.equal(client === "curl" ? JSON.parse(stdout).stdout : stdout.slice(0, -1), expected);
  }
});

inBrowser(
  "the template's languages are offered, and a signal is named",
  async ({ page, click, follow, see, signIn }) => {
    await signIn();
    await follow("Playground");
    await page.getByLabel("Language").selectOption("perl");
    await click("Run");
    await see("exit 0");
    await page.getByLabel("Code").fill("kill 'SEGV', $$");
    await click("Run");
    await see("killed by SIGSEGV: a segmentation fault");
    await page.getByLabel("Code").fill("exit 139");
    await click("Run");
    await see("exit 139: a segmentation fault");
  },
);

inBrowser(
  "output streams, a flood is cut, and Stop ends the program",
  async ({ page, click, follow, see, signIn }) => {
    await signIn();
    await follow("Playground");
    await page.getByLabel("Language").selectOption("bash");
    await page.getByLabel("Tenant").fill("a tenant/with a slash ");
    await page.getByLabel("Code").fill("echo $$ >pid; seq 60000; echo still-$((1 + 1)); sleep 600");
    await page.getByRole("button", { name: "Run", exact: true }).dblclick({ delay: 50 });
    await see("still-2");
    await see("Earlier output is not shown");
    await click("Stop");
    await see("Stopped.");
    const tenant = await api("GET /tenants/a%20tenant%2Fwith%20a%20slash");
    await until(() => sh(tenant, "test -s pid && ! kill -0 $(cat pid) && echo gone"));
  },
);

inBrowser(
  "code does not outlast its key",
  async ({ page, click, follow, see, signIn }) => {
    const { id, key } = await api("POST /keys", { name: "leaving" });
    await signIn(key);
    await follow("Playground");
    await page.getByLabel("Code").fill("print('a private thought')");
    await api(`DELETE /keys/${id}`);
    await page.keyboard.press("Control+Enter");
    await see("The key that you signed in with has been revoked.");
    assert.doesNotMatch(await page.evaluate(() => JSON.stringify(sessionStorage)), /private/);
    await page.getByLabel("API key").fill(KEY);
    await click("Sign in");
    assert.doesNotMatch(await page.getByLabel("Code").inputValue(), /private/);
  },
  { refusals: [401] },
);
