const assert = require("node:assert/strict");
const fs = require("node:fs");
const { SCRATCH, api, inBrowser, sh, type, until } = require("./harness");

inBrowser(
  "a double click opens one terminal, which can be left and rejoined",
  async ({ page, click, follow, see, signIn, submit, visit }) => {
    await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
    await signIn();
    const before = (await api("GET /sandboxes")).length;
    await page.getByRole("button", { name: "Open a terminal" }).first().dblclick({ delay: 50 });
    await type(page, "kept=42; echo served >index.html; nohup python3 -m http.server 3000 & echo up-$kept");
    await see("up-42");
    const [sandbox, ...others] = await api("GET /sandboxes");
    assert.equal(others.length, before);
    await follow("Templates");
    await page.locator(".xterm").waitFor({ state: "detached" });
    await visit(`#/sandboxes/${sandbox.id}/previews`);
    await click("Publish a port");
    await submit("Publish");
    await click("Copy a link that opens it for an hour");
    const link = await until(
      async () => (await page.evaluate(() => navigator.clipboard.readText())).match(/^http:.*3000-.*/)?.[0],
    );
    await until(() => sh(sandbox, "grep -i :0BB8 /proc/net/tcp*"));
    const visitor = await page.context().newPage();
    await visitor.goto(link);
    await see("served", visitor);
    await visitor.close();

    await follow("Terminal");
    await see("This shell was left running");
    await type(page, "echo again-$kept");
    await see("again-42");
  },
);

inBrowser(
  "a dropped folder is uploaded, and no tab wakes a paused sandbox",
  async ({ page, click, follow, row, see, signIn, visit }) => {
    const [sandbox, folder] = [await api("POST /sandboxes"), `${SCRATCH}/project`];
    for (const name of ["src", "empty"]) fs.mkdirSync(`${folder}/${name}`, { recursive: true });
    fs.writeFileSync(`${folder}/src/main.py`, "print(1)\n");
    await signIn();
    await visit(`#/sandboxes/${sandbox.id}/files`);
    await page.locator(".crumbs a + a").first().waitFor();
    const [devtools, { x, y }] = [
      await page.context().newCDPSession(page),
      await page.locator(".crumbs").boundingBox(),
    ];
    const data = { items: [], files: [folder], dragOperationsMask: 1 };
    for (const type of ["dragEnter", "dragOver", "drop"])
      await devtools.send("Input.dispatchDragEvent", { type, x: x + 300, y: y + 5, data });
    await row("project").waitFor();
    assert.equal(await sh(sandbox, "cat project/src/main.py; ls project"), "print(1)\nempty\nsrc\n");

    await click("Pause");
    await see("It must be awake to show its files");
    for (const tab of ["Terminal", "Screen", "Services", "Network", "Previews", "Details", "Files"]) {
      await follow(tab, page.locator(".tabs"));
      await until(async () => !(await page.locator(".loading").count()));
    }
    const events = await api(`GET /events?sandbox_id=${sandbox.id}`);
    assert.deepEqual(
      events.map(({ type }) => type),
      ["sandbox.paused", "sandbox.created"],
    );
    await follow("Sandboxes");
  },
  { refusals: [409] },
);

inBrowser(
  "what a deleted sandbox leaves has pages, and its delete can be found",
  async ({ page, click, follow, row, see, signIn, submit, visit }) => {
    await signIn();
    await follow("Workspaces");
    await click("New workspace");
    await submit("Create", { Name: "ledgers", "Size (MiB)": "16" });
    await row("ledgers").waitFor();
    const { id } = await api("PUT /tenants/bakery", { workspace: "ledgers" });
    await api("POST /tenants/bakery/snapshot", { name: "last-good" });
    await api(`DELETE /sandboxes/${id}`);
    await follow("Snapshots");
    await row("last-good")
      .getByRole("link", { name: id.slice(0, 8) })
      .click();
    await see("first admin key", row("DELETE /sandboxes/{id}"));
    for (const target of ["bakery", id.slice(0, 8)]) {
      await visit(`#/audit?target=${target}&team=*`);
      await page.getByLabel("Call contains").fill("delete");
      await until(async () => (await row("bakery").count()) === 1);
      await page.getByLabel("From").fill("2099-01-01T00:00");
      await see("No calls are recorded");
    }
    for (const [section, name] of [
      ["Snapshots", "last-good"],
      ["Workspaces", "ledgers"],
    ]) {
      await follow(section);
      await click("Delete", row(name));
      await submit("Delete");
      await row(name).waitFor({ state: "detached" });
    }
  },
);

inBrowser(
  "the screen is live, and takes clicks",
  async ({ page, see, signIn, visit }) => {
    const sandbox = await api("POST /sandboxes", { env_vars: { DISPLAY: ":0" } });
    await signIn();
    await visit(`#/sandboxes/${sandbox.id}/screen`);
    await see("There is no screen to show");
    await sh(sandbox, "Xvfb :0 -screen 0 640x400x24 -wr -ac -noreset -extension GLX >/tmp/x.log 2>&1 &");
    const screen = page.getByLabel("The desktop");
    const corner = (canvas) => {
      const copy = new OffscreenCanvas(1, 1).getContext("2d");
      copy.drawImage(canvas, 0, 0);
      return [canvas.width, ...copy.getImageData(0, 0, 1, 1).data].join();
    };
    await until(async () => (await screen.evaluate(corner)) === "640,255,255,255,255");
    await screen.click({ position: { x: 120, y: 80 } });
    await until(async () => (await sh(sandbox, "xdotool getmouselocation")).match(/^x:1(19|20) y:(79|80) /));
    await visit("#/nowhere");
    await api(`DELETE /sandboxes/${sandbox.id}`);
  },
  { refusals: [404, 409] },
);
