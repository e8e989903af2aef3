const assert = require("node:assert/strict");
const { execFile } = require("node:child_process");
const { promisify } = require("node:util");
const { KEY, api, inBrowser, until } = require("./harness");

inBrowser(
  "the reference finds a field, describes it, and has an example that works",
  async ({ page, click, follow, see, signIn }) => {
    await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
    await signIn();
    await follow("API reference");
    const only = async (words) => {
      await page.getByLabel("Search").fill(words);
      await until(async () => (await page.locator(".route").count()) === 1);
      await page.locator(".route summary").click();
    };
    await only("post per_host");
    await see("It needs a key, and acts for that key's team.");
    await see("which needs it: the header's name");
    await click("Copy the example");
    const example = await page.evaluate(() => navigator.clipboard.readText());
    await promisify(execFile)("sh", ["-c", example], {
      env: { PATH: process.env.PATH, SIMMER_API_KEY: KEY },
    });
    assert.deepEqual((await api("GET /secrets/example")).hosts, ["api.example.com"]);
    await api("DELETE /secrets/example");

    await only("group_by");
    await see("The default is 31 days before to or now, whichever is earlier.");
    await only("/judge/stream");
    await see("each case's result as it ends");
  },
);
