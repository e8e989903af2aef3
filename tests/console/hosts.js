const assert = require("node:assert/strict");
const { test } = require("node:test");
const { Cluster, HAS_POSTGRES } = require("./cluster");
const { KEY, api, inBrowser, until } = require("./harness");

const MARKUP = "<img src=x onerror=alert(1)>";

inBrowser("a single host is listed, with nothing to drain", async ({ page, follow, row, see, signIn }) => {
  const [host] = await api("GET /hosts");
  await signIn();
  await follow("Hosts");
  await see(/^up$/, row(host.name));
  await see(/ of [\d.]+ GiB/, row(host.name));
  assert.equal(await page.locator("main button").count(), 0);

  await page.route("**/hosts", (route) => route.fulfill({ json: [{ ...host, name: MARKUP }] }));
  await row(MARKUP).waitFor();
  assert.equal(await page.locator("main img").count(), 0);
});

async function pictures(page, name) {
  if (!process.env.SCREENSHOTS) return;
  for (const colorScheme of ["dark", "light"]) {
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${colorScheme}.png` });
  }
}

async function throughDrainAndLoss([a, b, c], { page, click, follow, row, see, signIn, submit, visit }) {
  const on = (host, line, body) => api(line, body, KEY, host.origin);
  const fact = (name) => page.locator(`dt:text-is("${name}") + dd`);
  const status = (host, text) => see(new RegExp(`^${text}$`), row(host.name));
  const root = `${process.env.SIMMER_TEST_DIR}/busybox`;
  await on(a, "POST /templates/import", { name: "busybox", path: root });
  const [moved, lost] = [
    await on(b, "PUT /tenants/moved", { template: "busybox" }),
    await on(c, "PUT /tenants/lost", { template: "busybox" }),
  ];
  await signIn(KEY, a.origin);
  await visit(`#/tenants/${moved.id}/details`);
  await see(b.name, fact("Host"));
  await fact("Uploaded").locator("time").waitFor();

  await follow("Hosts");
  await see("3 of 3 up, with 2 sandboxes in all");
  await see("lead", row(a.name));
  await see("this host", row(a.name));
  await click("Drain", row(b.name));
  await pictures(page, "hosts-drain");
  await submit("Drain");
  await status(b, "drained");
  assert.notEqual((await on(a, "GET /tenants/moved")).host, b.name);

  await until(async () => (await on(a, "GET /tenants/lost")).uploaded_at);
  await c.end("SIGKILL");
  await status(c, "down");
  await pictures(page, "hosts-cluster");
  await click("Undrain", row(b.name));
  await status(b, "up");
  await click("Remove", row(c.name));
  await submit("Remove");
  await row(c.name).waitFor({ state: "detached" });

  const { activation } = await on(a, "POST /tenants/lost/exec", { command: ":" });
  await visit(`#/tenants/${lost.id}/details`);
  const from = await fact("Recovered").locator("time").getAttribute("datetime");
  assert.equal(from, activation.recovered_from);
  await click("Pause");
  await see("paused in storage", page.locator(".page-head"));
  await pictures(page, "sandbox-recovered");
}

const STORY = "hosts are drained, undrained and removed, and a sandbox says where it has been";
if (HAS_POSTGRES) {
  inBrowser(STORY, async (user) => {
    const cluster = new Cluster();
    try {
      await cluster.start(["node-a", "node-b", "node-c"]);
      await throughDrainAndLoss(cluster.hosts, user);
      // Or the page would report the gateways' end.
      await user.visit("#/nowhere");
      await user.see("There is no such page");
    } finally {
      await cluster.stop();
    }
  });
} else {
  test(STORY, { skip: "SKIPPED THE CONSOLE ON A CLUSTER: PostgreSQL is not in /usr/lib/postgresql" });
}
