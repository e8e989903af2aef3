const assert = require("node:assert/strict");
const { ORIGIN, api, inBrowser, sh, until } = require("./harness");

inBrowser(
  "a build's log is followed live, to success or cancellation",
  async ({ page, click, follow, see, signIn, submit }) => {
    const log = page.getByRole("log");
    const build = async (Name, steps) => {
      await follow("Templates");
      await click("New template");
      await submit("Build", { Name, Dockerfile: `FROM template:busybox\n${steps}` });
    };
    await signIn();
    await build("endless", "RUN echo step-$((1 + 1)); sleep 600");
    await see("step-2", log);
    assert.equal((await api("GET /templates/endless")).status, "building");
    await click("Cancel the build");
    await see("cancelled");

    await build("app", "RUN exit 7");
    await see("failed", page.locator(".page-head"));
    await click("Edit");
    const text = page.getByRole("dialog").getByRole("textbox");
    const mended = (await text.inputValue()).replace(
      "exit 7",
      () => "echo built-$((2 + 2)) >/mark; cat /mark",
    );
    await text.fill(mended);
    await page.keyboard.press("Escape");
    await click("Edit");
    assert.equal(await text.inputValue(), mended);
    await submit("Build");
    await see("built-4", log);
    await see("ready", page.locator(".page-head"));
    await click("Resize the pool");
    await submit("Save", { Minimum: "2", Maximum: "2" });
    await see("2 of 2");
    assert.equal((await api("POST /run", { template: "app", command: "cat /mark" })).stdout, "built-4\n");
  },
);

inBrowser(
  "the overview counts activations, and says when a pool falls behind",
  async ({ page, row, see, signIn, visit }) => {
    const overview = () => api("GET /console/overview?seconds=900");
    const coldStarts = async () => (await overview()).pools.find((pool) => pool.template === "busybox").cold;
    await api("PUT /pools/busybox", { min: 0, max: 0 });
    for (let n = 0; n < 6; n++) await api("POST /run", { template: "busybox", command: ":" });
    const metrics = await (await fetch(`${ORIGIN}/metrics`)).text();
    const counted = Number(
      /^simmer_activation_seconds_count{template="busybox",source="cold"} (\d+)/m.exec(metrics)[1],
    );
    await until(async () => (await coldStarts()) === counted);

    await signIn();
    await visit("#/?seconds=900");
    await see(/The \w+ pool is falling behind/);
    const { count, buckets } = (await overview()).sources.find(({ source }) => source === "cold");
    await see(new RegExp(`^${count}$`), row("cold"));
    assert.equal(await row("cold").locator(".histogram i").count(), buckets.filter(Boolean).length);
    assert.equal(await page.locator(".chart canvas").count(), 2);
    await see(/free of [\d.]+ GiB/);
  },
);

inBrowser(
  "a secret is added and bound, and its value never comes back",
  async ({ page, click, follow, row, signIn, submit, visit }) => {
    const sandbox = await api("POST /sandboxes");
    await signIn();
    await follow("Secrets");
    await click("New secret");
    await page.getByLabel("Sent as").selectOption("api-key");
    await page.getByLabel("Word before the value").fill("Token");
    await page.getByLabel("Value", { exact: true }).fill("the-real-value");
    await submit("Save", { Name: "billing", Hosts: "api.billing.example", Header: "Authorization" });
    await row("api.billing.example").getByText("Authorization: Token …").waitFor();
    assert.equal(await page.locator("input[type=password]").count(), 0);
    await visit(`#/sandboxes/${sandbox.id}/details`);
    await click("Bind a secret");
    await page.getByRole("option", { name: "billing" }).waitFor({ state: "attached" });
    await submit("Bind", { Variable: "BILLING_KEY" });
    await row("BILLING_KEY").waitFor();
    assert.match(await sh(sandbox, "echo $BILLING_KEY"), /^(?!the-real-value)\S+/);
  },
);

inBrowser(
  "a key is shown once, revoked, and audited",
  async ({ page, click, follow, row, see, signIn, submit }) => {
    await signIn();
    await follow("Keys");
    await row("yours").waitFor();
    await click("New key");
    await submit("Create", { Name: "for-ci" });
    const key = await page.locator(".issued").textContent();
    await click("Done");
    assert(!(await page.content()).includes(key));
    await api("GET /sandboxes", undefined, key);
    await click("Revoke", row("for-ci"));
    await submit("Revoke");
    await see("revoked", row("for-ci"));
    await assert.rejects(api("GET /sandboxes", undefined, key), /401/);

    await follow("Audit log");
    await row("DELETE /keys/{id}").first().getByRole("link").click();
    await until(async () => (await row("first admin key").count()) === 2);
    assert.deepEqual(await page.locator("td.wide").allTextContents(), ["DELETE /keys/{id}", "POST /keys"]);
  },
);
