const assert = require("node:assert/strict");
const { ORIGIN, api, inBrowser, whileStopped } = require("./harness");

const COUNT = 10_000;

/** Copies of one tenant's record, as a reboot leaves it. They have no disks, so cannot be woken. */
const copiesOf = (id) => `
  WITH RECURSIVE
    numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ${COUNT - 1}),
    copies AS (SELECT n, printf('%08x-0000-4000-8000-000000000000', n) AS id, 'crowd-' || n AS key FROM numbers)
  INSERT INTO sandboxes (id, team_id, name, record)
  SELECT copies.id, team_id, key, json_set(record,
    '$.id', copies.id, '$.tenant', key, '$.name', key, '$.metadata.shard', '' || (n % 100),
    '$.created_us', json_extract(record, '$.created_us') + n)
  FROM copies, sandboxes WHERE sandboxes.id = '${id}'`;

inBrowser(
  "ten thousand tenants can be counted, paged through and searched",
  async ({ page, click, row, see, signIn, visit }) => {
    const team = await api("POST /teams", { name: "multitude" });
    const { key } = await api("POST /keys", { name: "multitude", team_id: team.id, admin: true });
    await signIn();
    const oldest = await api("PUT /tenants/oldest", {}, key);
    await whileStopped(copiesOf(oldest.id));
    const keep = (name) =>
      process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/crowd-${name}.png` });

    await page.goto(ORIGIN);
    await see("the gateway has restarted");
    await signIn(key);
    await visit("#/");
    await see("10,000", page.locator(".measure").filter({ hasText: "Your sandboxes" }));
    await keep("overview");
    await visit("#/tenants");
    await see("1–50 of 10,000");
    await row("crowd-9999").waitFor();
    assert.equal(await page.locator("tbody tr").count(), 50);
    await keep("tenants");
    await click("Next page");
    await see("51–100 of 10,000");
    await row("crowd-9949").waitFor();
    await visit(`#/tenants?offset=${COUNT - 50}`);
    await row("oldest").waitFor();

    const search = page.getByPlaceholder("Name, id, or metadata");
    await search.fill("shard=42");
    await see("1–50 of 100");
    await search.fill("crowd-77");
    await see("1–50 of 111");
    assert.equal(await page.locator("tbody tr a").first().textContent(), "crowd-77");

    await page.keyboard.press("Control+k");
    await page.getByRole("dialog").waitFor();
    await page.keyboard.type("crowd-4321");
    await see("crowd-4321", page.getByRole("dialog"));
    await page.keyboard.press("Enter");
    await page.getByRole("heading", { name: "crowd-4321" }).waitFor();
    // A purge would remove them one commit at a time.
    await whileStopped(`DELETE FROM sandboxes WHERE team_id = '${team.id}' AND id != '${oldest.id}'`);
    await signIn();
  },
  { refusals: [401] },
);
