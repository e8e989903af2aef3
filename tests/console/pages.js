const assert = require("node:assert/strict");
const { api, inBrowser, sh, until } = require("./harness");

const HOSTILE = `"'><img src=x onerror=alert(1)><svg onload=alert(2)>`;

function allIsInReach() {
  const isWhole = (part) => part.scrollWidth <= part.clientWidth;
  const isOnScreen = (button) => button.getBoundingClientRect().right <= innerWidth;
  return (
    [document.documentElement, ...document.querySelectorAll(".table")].every(isWhole) &&
    [...document.querySelectorAll("main button")].every(isOnScreen)
  );
}

async function hostileTenant() {
  const tenant = await api(`PUT /tenants/${encodeURIComponent(HOSTILE)}`, {
    name: HOSTILE,
    metadata: { [HOSTILE]: HOSTILE },
  });
  await api(`POST /sandboxes/${tenant.id}/snapshot`, { name: HOSTILE });
  await api(`POST /sandboxes/${tenant.id}/exec`, {
    command: 'echo "$N" >"$N"; ln -s "$N" link',
    env: { N: HOSTILE },
  });
  await api(`PUT /sandboxes/${tenant.id}/services/say`, { command: 'echo "$N"', env: { N: HOSTILE } });
  await sh(tenant, "touch -d @99999999999999 from-the-future");
  return `#/tenants/${tenant.id}`;
}

inBrowser(
  "every page works in both themes, and shows hostile names as text",
  async ({ page, click, see, signIn, visit }) => {
    const tenant = await hostileTenant();
    await api("POST /keys", { name: HOSTILE, team_id: (await api("POST /teams", { name: HOSTILE })).id });
    const shown = (part) => page.locator(`main ${part}`).filter({ hasText: HOSTILE }).first().waitFor();
    const pages = {
      "#/": () => see("Activations by source"),
      "#/playground": async () => {
        await page.getByLabel("Code").fill(`print('''${HOSTILE}''')`);
        await click("Run");
        await shown(".log");
      },
      "#/sandboxes": () => shown("td code"),
      "#/tenants": () => shown("td a"),
      [`${tenant}/terminal`]: async () => {
        await page.locator(".xterm").click();
        await page.keyboard.type("cat link\n");
        await shown(".xterm-rows");
      },
      [`${tenant}/files`]: () => shown("td"),
      [`${tenant}/services`]: () => shown(".log"),
      [`${tenant}/usage`]: () => see("sandbox.created"),
      [`${tenant}/network`]: () => see("Nothing is logged here"),
      [`${tenant}/previews`]: () => see("No port is published"),
      [`${tenant}/snapshots`]: () => shown("td"),
      [`${tenant}/details`]: () => shown("dd"),
      "#/templates": () => see("busybox"),
      "#/templates/busybox": () => see("No builds"),
      "#/snapshots": () => shown("td"),
      "#/workspaces": () => see("No workspaces yet"),
      "#/usage": () => shown("td"),
      "#/events": () => shown("td"),
      "#/hosts": () => see("One host"),
      "#/secrets": () => page.locator("main table, main .empty").waitFor(),
      "#/keys": () => shown("td"),
      "#/audit": () => shown("td"),
      "#/reference": async () => {
        await page.getByText("/run", { exact: true }).click();
        await see("timeout_s");
      },
      "#/nowhere": () => see("There is no such page"),
    };
    await signIn();
    for (const [hash, check] of Object.entries(pages)) {
      await visit(hash);
      await check();
      assert.equal(await page.locator("main img, [onload], [onerror]").count(), 0, hash);
      const name = hash.replace(tenant, "#/sandbox").slice(2).replace("/", "-") || "overview";
      for (const width of [390, 1280]) {
        await page.setViewportSize({ width, height: 860 });
        await until(() => page.evaluate(allIsInReach)).catch(() =>
          assert.fail(`${hash} is cut off at ${width} px`),
        );
        if (process.env.SCREENSHOTS)
          await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${width}.png` });
      }
      for (const theme of ["dark", "light"]) {
        await page.emulateMedia({ colorScheme: theme });
        await until(
          async () => (await page.evaluate(() => getComputedStyle(document.body).colorScheme)) === theme,
        );
        if (process.env.SCREENSHOTS)
          await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}-${theme}.png` });
      }
    }
    await click("Dark theme");
    await page.reload();
    await click("Light theme");
  },
);

inBrowser(
  "failures say what went wrong, and an outage keeps the last data",
  async ({ page, click, see, signIn, submit, visit }) => {
    await signIn();
    await visit(`#/sandboxes/${encodeURIComponent("../keys")}`);
    await see("This could not be loaded");
    await visit("#/sandboxes");
    await click("New sandbox");
    await submit("Create", { Metadata: "no equals sign" });
    await see("is not key=value", page.getByRole("dialog"));
    await page.keyboard.press("Escape");

    await visit("#/templates");
    await see("busybox");
    await page.route("**/templates", (route) => route.fulfill({ status: 502, body: "Bad Gateway" }));
    await see("The request got a 502. What you see may be out of date.");
    await see("busybox");
  },
  { refusals: [404, 502] },
);
