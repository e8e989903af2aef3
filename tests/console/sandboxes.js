const assert = require("node:assert/strict");
const { randomBytes } = require("node:crypto");
const fs = require("node:fs");
const { api, inBrowser, sh, type, until } = require("./harness");

inBrowser(
  "one click opens a shell, with colours, resizing and Ctrl-C",
  async ({ page, click, follow, see, signIn }) => {
    await signIn();
    await click("Open a terminal");
    await type(page, String.raw`kept=$((6 * 7)); printf '\e[38;2;1;2;3m%s\e[m\n' rgb-$kept; stty size`);
    const screen = page.locator(".xterm-rows");
    const styleOf = (node) => [getComputedStyle(node).color, getComputedStyle(node).whiteSpace];
    assert.deepEqual(await screen.getByText("rgb-42").evaluate(styleOf), ["rgb(1, 2, 3)", "pre"]);

    const rows = () => screen.locator("> div").count();
    const before = await rows();
    await see(new RegExp(`^${before} \\d+`), screen);
    await page.setViewportSize({ width: 1200, height: 600 });
    await until(async () => (await rows()) < before);
    await type(page, "stty size; sleep 600");
    await see(new RegExp(`^${await rows()} \\d+`), screen);
    await page.keyboard.press("Control+c");
    await see("^C", screen);

    await follow("Details");
    await follow("Terminal");
    await type(page, "exit $kept");
    await see("The shell has ended (exit 42)");
  },
);

inBrowser(
  "files go up and come down unchanged, and are never rendered",
  async ({ page, click, follow, row, see, signIn, submit, visit }) => {
    const sandbox = await api("POST /sandboxes");
    await signIn();
    await visit(`#/sandboxes/${sandbox.id}/files`);
    await click("New folder");
    await submit("Create", { Name: "a b&c#d" });
    await follow("a b&c#d");
    await see("This folder is empty");

    const buffer = Buffer.concat([Buffer.from("<script>alert(1)</script>"), randomBytes(300_000)]);
    const file = { name: "naïve +%20.html", mimeType: "text/html", buffer };
    await page.locator("input[type=file]").setInputFiles(file);
    await see("293 KiB", row(file.name));
    assert.equal(await sh(sandbox, `wc -c <'a b&c#d/${file.name}'`), `${buffer.length}\n`);
    const [download] = await Promise.all([page.waitForEvent("download"), click("Download")]);
    assert(fs.readFileSync(await download.path()).equals(buffer));
    assert.match(download.suggestedFilename(), /\.html$/);

    await page.locator("input[type=file]").setInputFiles({ ...file, buffer: Buffer.from("new") });
    await submit("Replace");
    await see("3 B", row(file.name));
    await click("Delete", row(file.name));
    await submit("Delete");
    await see("This folder is empty");
    assert.equal(await sh(sandbox, "find . -name '*.html' -o -name 'a b*'"), "./a b&c#d\n");

    // The listing does not show this one.
    await sh(sandbox, "echo old >'a b&c#d/unseen'");
    await page.locator("input[type=file]").setInputFiles({ ...file, name: "unseen" });
    await see("Replace unseen?", page.getByRole("dialog"));
    assert.equal(await sh(sandbox, "cat 'a b&c#d/unseen'"), "old\n");
    await submit("Cancel");
  },
  { refusals: [412] },
);

inBrowser(
  "a tenant is made, paused, woken, rolled back, forked and deleted",
  async ({ page, click, follow, row, see, signIn, submit }) => {
    const state = async () => (await api("GET /tenants/acme")).status;
    await signIn();
    await follow("Tenants");
    await click("New tenant");
    await submit("Create", { Key: "acme", Metadata: "plan=pro" });
    await type(page, "echo first >note; echo wrote-$?");
    await see("wrote-0");
    await click("Pause");
    await see("The sandbox is paused");

    await page.reload();
    await see("The sandbox is paused");
    assert.equal(await state(), "paused");
    await click("Wake and connect");
    await type(page, "echo $(cat note)-again");
    await see("first-again");

    await follow("Tenants");
    await click("Pause", row("acme"));
    await see("paused", row("acme"));
    await click("Resume", row("acme"));
    await see("active", row("acme"));
    assert.equal(await state(), "active");

    const tenant = await api("GET /tenants/acme");
    await follow("acme");
    await follow("Snapshots", page.locator(".tabs"));
    await click("Take a snapshot");
    await submit("Take it", { Name: "before" });
    await row("before").waitFor();
    await sh(tenant, "echo second >note");
    await click("Roll back");
    await submit("Roll back");
    await see("Rolled back to before", page);

    await click("Fork");
    await page.waitForURL(/#\/sandboxes\//);
    const copy = { id: page.url().split("/").at(-1) };
    assert.notEqual(copy.id, tenant.id);
    assert.equal(await sh(copy, "cat note"), "first\n");
    await page.locator(".xterm").waitFor();
    await click("Delete");
    await submit("Delete");
    await page.waitForURL(/#\/sandboxes$/);
    await assert.rejects(api(`GET /sandboxes/${copy.id}`), /404/);
  },
  { refusals: [404] },
);

inBrowser(
  "tenants are searched and paged on the server",
  async ({ page, click, follow, see, signIn, submit, visit }) => {
    const { key } = await api("POST /keys", { team_id: (await api("POST /teams", { name: "crowd" })).id });
    for (let n = 1; n <= 52; n++) {
      const metadata = { parity: n % 2 ? "odd" : "even", owner: `Owner No ${n}` };
      await api(`PUT /tenants/user-${n}`, { template: "busybox", metadata, idle_pause_seconds: 0.01 }, key);
    }
    await api("POST /sandboxes", { name: "user-but-no-tenant", from_template: "busybox" }, key);
    const names = () => page.locator("tbody .name").allTextContents();
    const listed = (...expected) => until(async () => String(await names()) === String(expected));
    await signIn(key);
    await follow("Tenants");
    await see("1–50 of 52");
    await click("Next page");
    await listed("user-2", "user-1");

    await page.keyboard.press("/");
    await page.keyboard.type("user-5");
    await listed("user-5", "user-52", "user-51", "user-50");
    await page.keyboard.type(" parity=even");
    await listed("user-52", "user-50");
    await page.reload();
    await listed("user-52", "user-50");
    await page.getByLabel("Search").fill('owner="Owner No 3"');
    await listed("user-3");
    await page.getByLabel("Search").fill("owner=Owner No 4");
    await listed("user-4");
    await page.getByLabel("Search").fill("parity=eve");
    await see("Nothing matches");

    await page.keyboard.press("Control+k");
    await page.keyboard.type("USER-17");
    await page.getByRole("option", { name: "user-17" }).waitFor();
    await page.keyboard.press("Enter");
    await page.getByRole("heading", { name: "user-17" }).waitFor();
    const { states, total } = await api(
      "GET /console/sandboxes?tenants=true&status=active&q=parity=odd",
      undefined,
      key,
    );
    assert.deepEqual([total, states.active + states.pausing + states.paused], [states.active, 26]);

    await page.keyboard.press("Control+k");
    await page.keyboard.type("user-");
    await page.getByRole("option", { name: "user-52" }).waitFor();
    await page.keyboard.type("42\n");
    await page.getByRole("heading", { name: "user-42" }).waitFor();

    await api("DELETE /tenants/user-2", undefined, key);
    await visit("#/tenants?offset=50");
    await listed("user-1");
    await click("Delete");
    await submit("Delete");
    await until(async () => (await names()).length === 50);
  },
);

inBrowser(
  "rules are edited, and what they block is logged",
  async ({ click, row, see, signIn, submit, visit }) => {
    const sandbox = await api("POST /sandboxes");
    await signIn();
    await visit(`#/sandboxes/${sandbox.id}/network`);
    await click("Edit rules");
    await submit("Save", { Allow: "allowed.example" });
    await see("Only what is allowed");
    await sh(sandbox, "getent hosts blocked.example");
    await see("blocked", row("blocked.example:53").first());
  },
);

inBrowser(
  "a new tenant whose key is taken changes nothing",
  async ({ page, click, follow, see, signIn }) => {
    await api("PUT /tenants/taken", { metadata: { plan: "gold" } });
    await signIn();
    await follow("Tenants");
    await click("New tenant");
    await page.getByLabel("Key").fill("taken");
    await page.getByLabel("Metadata").fill("plan=free");
    await click("Create");
    await see('The tenant "taken" exists', page.getByRole("dialog"));
    await click("Cancel");
    assert.deepEqual((await api("GET /tenants/taken")).metadata, { plan: "gold" });
    await api("DELETE /tenants/taken");
  },
  { refusals: [412] },
);
