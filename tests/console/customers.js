const assert = require("node:assert/strict");
const fs = require("node:fs");
const { api, inBrowser, sh, until } = require("./harness");

async function build(line, word) {
  const steps = [{ run: `echo ${word} >/edition; echo ${word} >/config` }];
  const name = line === "POST /templates" ? { name: "shop", memory_mib: 256 } : {};
  const started = await api(line, { ...name, build_spec: { from: "template:busybox", steps } });
  const path = `GET /templates/shop/builds/${started.build_id ?? started.id}`;
  await until(async () => (await api(path)).status === "ready");
}

inBrowser(
  "a tenant gets a service and a schedule, and is resized, upgraded and billed",
  async ({ page, click, follow, row, see, signIn, submit, visit }) => {
    await build("POST /templates", "one");
    await api("POST /workspaces", { name: "stock", size_mib: 32 });
    const tenant = await api("PUT /tenants/grocer", { template: "shop" });
    await sh(tenant, "echo mine >/config");
    await signIn();
    await visit(`#/tenants/${tenant.id}/services`);
    await click("New service");
    await submit("Start", { Name: "web", Command: "echo out-$((6 * 7)); exit 3" });
    await see("out-42");
    await see("exit 3", row("web"));
    await click("New schedule");
    await submit("Save", { Name: "tick", "Cron line": "* * * * * *", Command: "echo ran-$((2 * 4))" });
    await see("exit 0", row("tick"));
    await click("New schedule");
    await page.getByLabel("Name").fill("tick");
    await page.getByLabel("Cron line").fill("@daily");
    await page.getByLabel("Command").fill("true");
    await click("Save");
    await see("exists", page.getByRole("dialog"));
    await click("Cancel");
    await click("Runs");
    await see("ran-8", page.getByRole("dialog"));
    await click("Done");
    for (const name of ["tick", "web"]) {
      await click("Delete", row(name));
      await submit("Delete");
      await row(name).waitFor({ state: "detached" });
    }

    await follow("Details");
    await click("Resize");
    await submit("Save", { "Memory (MiB)": "192", "Disk (MiB)": "8192" });
    await see("These changes wait for a restart: disk.");
    await click("Mount");
    await submit("Mount", { Workspace: "stock", Path: "/stock" });
    await see("stock at /stock");
    await build("POST /templates/shop/builds", "two");
    await click("Upgrade");
    await submit("Upgrade");
    await see("/config", page.getByRole("dialog"));
    await click("Done");
    assert.equal(await sh(tenant, "cat /edition /config"), "two\nmine\n");

    await follow("Workspaces");
    await click("Versions", row("stock"));
    await submit("Keep a version", { "Label of a new one": "opening" });
    await click("Versions", row("stock"));
    await see("opening", page.getByRole("dialog"));
    await click("Cancel");

    await build("POST /templates/shop/builds", "three");
    await visit("#/templates/shop");
    await click("Roll out");
    await submit("Roll out", { Drop: "/config" });
    await see("Upgraded: 1 tenant", page);
    assert.equal(await sh(tenant, "cat /edition /config"), "three\nthree\n");

    await click("Add or move a tag");
    await submit("Save", { Tag: "stable" });
    await row("stable").waitFor();
    assert.equal(
      (await api("POST /run", { template: "shop:stable", command: "cat /edition" })).stdout,
      "three\n",
    );

    await visit(`#/tenants/${tenant.id}/usage`);
    await page.getByRole("img", { name: "CPU by day" }).waitFor();
    await see("sandbox.upgraded");
    await visit("#/usage");
    await row("grocer").waitFor();
    const [download] = await Promise.all([page.waitForEvent("download"), click("Download CSV")]);
    assert.match(fs.readFileSync(await download.path(), "utf8"), /^grocer,/m);

    await visit("#/events");
    await click("New webhook");
    await submit("Create", { URL: "https://93.184.216.1/", Events: "sandbox.upgrade_failed" });
    await see("whsec_", page.getByRole("dialog"));
    await click("Done");
    await click("Delete", row("93.184.216.1"));
    await submit("Delete");
    await see("No webhooks");
    for (const path of ["tenants/grocer", "templates/shop", "workspaces/stock"]) await api(`DELETE /${path}`);
  },
  { refusals: [412] },
);
