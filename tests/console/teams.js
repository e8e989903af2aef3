const assert = require("node:assert/strict");
const { api, inBrowser, until } = require("./harness");

inBrowser(
  "an admin can undo too low a rate, and is told of a bad value beside its field",
  async ({ page, click, follow, row, see, signIn, submit }) => {
    const own = page
      .locator(".card")
      .filter({ hasText: "New team" })
      .locator("tr")
      .filter({ hasText: "default" });
    const change = async (fields) => {
      await click("Change the name or quotas", own);
      await submit("Save", fields);
    };
    await signIn();
    await follow("Keys");
    await change({ Sandboxes: "-1" });
    await see("Sandboxes must be a whole number from 0 to 4294967295, not -1", page.locator("dialog .field"));
    await submit("Save", { Sandboxes: "", "Requests a second": "0.01" });
    await see("0.01/s", own);
    await api("GET /sandboxes");
    await assert.rejects(api("GET /sandboxes"), /429/);
    await page.reload();
    await row("yours").waitFor();
    await change({ "Requests a second": "" });
    await until(async () => !(await own.textContent()).includes("/s"));
    await api("GET /sandboxes");
  },
  { refusals: [400] },
);

inBrowser(
  "another team's pool is resized, and the team is renamed and deleted",
  async ({ page, click, follow, row, see, signIn, submit }) => {
    const { key } = await api("POST /keys", { team_id: (await api("POST /teams", { name: "lab" })).id });
    await api("POST /templates", { name: "theirs", build_spec: { from: "template:busybox" } }, key);
    await until(async () => (await api("GET /templates/theirs", undefined, key)).status === "ready");
    await signIn();
    await follow("Templates");
    await see("lab", row("theirs"));
    await click("Resize the pool", row("theirs"));
    await submit("Save", { Minimum: "1", Maximum: "1" });
    await see("1–1", row("theirs"));

    const team = (name) => row(name).filter({ hasText: "no limit" });
    await follow("Keys");
    await click("Change the name or quotas", team("lab"));
    await submit("Save", { Name: "studio" });
    await click("Delete", team("studio"));
    await submit("Delete");
    await see("The team still has templates", page.getByRole("dialog"));
    await api("DELETE /templates/theirs", undefined, key);
    await submit("Delete");
    await team("studio").waitFor({ state: "detached" });
    await assert.rejects(api("GET /sandboxes", undefined, key), /401/);
  },
  { refusals: [409] },
);
