const assert = require("node:assert/strict");
const { execFileSync, spawn } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const { test } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
const { chromium } = require("playwright-core");

const { SIMMER_TEST_BIN: SIMMER, SIMMER_TEST_DIR: SCRATCH, SIMMER_TEST_BUSYBOX: BUSYBOX } = process.env;
const ORIGIN = "http://127.0.0.1:8787";
const KEY = "the-console's-admin-key";
// Only how long to wait before giving up. No test asserts how long something takes.
const PATIENCE_MS = 60_000;
const VIEWPORT = { width: 1360, height: 860 };
const DATA = ["--data-dir", `${SCRATCH}/data`];
const SETTINGS = `
backend = "namespace"
idle_pause = "off"
preview_domain = "simmer.localhost"

[templates.host]
min = 3
max = 3
memory_mib = 256
interpreters = ["python"]
`;

let gateway, browser, page, problems, signedInWith;

async function until(condition) {
  for (const deadline = Date.now() + PATIENCE_MS; ; await sleep(50)) {
    const value = await condition();
    if (value) return value;
    assert(Date.now() < deadline, `this never came to hold: ${condition}`);
  }
}

/** `line` is a method and a path. */
async function api(line, body, key = KEY, origin = ORIGIN) {
  const [method, path] = line.split(" ");
  const reply = await fetch(origin + path, {
    method,
    headers: { "X-API-Key": key },
    body: JSON.stringify(body),
  });
  const text = await reply.text();
  assert(reply.ok, `${line}: ${reply.status} ${text}`);
  return JSON.parse(text || "null");
}

const sh = async (sandbox, command) => (await api(`POST /sandboxes/${sandbox.id}/exec`, { command })).stdout;

/** Types a line into the terminal. */
async function type(page, line) {
  await page.locator(".xterm-helper-textarea:focus").waitFor({ state: "attached" });
  await page.keyboard.type(`${line}\n`);
}

/** The least that a build can start from. */
function importBusybox() {
  const root = `${SCRATCH}/busybox`;
  fs.mkdirSync(`${root}/bin`, { recursive: true });
  fs.copyFileSync(BUSYBOX, `${root}/bin/busybox`);
  for (const name of ["sh", "cat", "sleep"]) fs.symlinkSync("busybox", `${root}/bin/${name}`);
  return api("POST /templates/import", { name: "busybox", path: root });
}

/** One for all tests, since a new profile takes longer than most of them. */
async function openPage() {
  const context = await browser.newContext({ viewport: VIEWPORT, reducedMotion: "reduce" });
  context.setDefaultTimeout(PATIENCE_MS);
  page = await context.newPage();
  page.on("console", (message) => message.type() === "error" && problems.push(message.text()));
  page.on("pageerror", (error) => problems.push(error.stack));
  page.on("dialog", (alert) => problems.push(`an alert: ${alert.message()}`) && alert.dismiss());
  page.on("request", (request) => new URL(request.url()).port !== "8787" && problems.push(request.url()));
}

async function startGateway() {
  gateway = spawn(SIMMER, ["serve", ...DATA, "--config", `${SCRATCH}/simmer.toml`], {
    env: { ...process.env, SIMMER_API_KEY: KEY },
    stdio: ["ignore", "ignore", fs.openSync(`${SCRATCH}/gateway.log`, "a")],
  });
  await until(async () => {
    assert.equal(gateway.exitCode, null, "the gateway has ended");
    return (await fetch(`${ORIGIN}/ready`).catch(() => ({}))).ok;
  });
}

async function stopGateway() {
  if (gateway?.kill()) await once(gateway, "exit");
}

/** Changes the gateway's records between a stop and a start, with no page open to miss it. */
async function whileStopped(sql) {
  await page.goto("about:blank");
  signedInWith = null;
  await stopGateway();
  execFileSync("sqlite3", [`${SCRATCH}/data/simmer.db`, sql]);
  await startGateway();
}

async function start() {
  fs.writeFileSync(`${SCRATCH}/simmer.toml`, SETTINGS);
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  await Promise.all([openPage(), startGateway()]);
  await importBusybox();
}

async function stop() {
  await browser?.close();
  await stopGateway();
  execFileSync(SIMMER, ["purge", "--yes", ...DATA], { stdio: "ignore" });
}

/** What a test does to a page, in a user's words. */
function drive() {
  const button = (name, within = page) => within.getByRole("button", { name, exact: true });
  const dialog = page.getByRole("dialog");
  return {
    page,
    click: (name, within) => button(name, within).click(),
    follow: (name, within = page) => within.getByRole("link", { name, exact: true }).first().click(),
    see: (text, within = page.locator("main")) => within.getByText(text).first().waitFor(),
    row: (text) => page.locator("tbody tr").filter({ hasText: text }),
    visit: (hash) => page.evaluate((hash) => (location.hash = hash), hash),
    async signIn(key = KEY, origin = ORIGIN) {
      if (signedInWith === key + origin) return;
      await page.context().clearCookies();
      await page.goto(origin);
      await page.getByLabel("API key").fill(key);
      await page.keyboard.press("Enter");
      await button("Sign out").waitFor();
      signedInWith = key + origin;
    },
    /** Fills in the open dialog, by its labels. */
    async submit(verb, fields = {}) {
      for (const [label, text] of Object.entries(fields))
        await dialog
          .getByRole("textbox", { name: label })
          .or(dialog.getByLabel(label, { exact: true }))
          .fill(text);
      await button(verb, dialog).click();
    },
  };
}

/**
 * A test that also fails on any error in the page, any breach of the content security policy, any
 * request to elsewhere, and any refusal but those in `refusals`.
 */
function inBrowser(name, body, { refusals = [] } = {}) {
  const isExpected = (text) => refusals.some((status) => text.includes(`with a status of ${status}`));
  test(name, { timeout: 5 * PATIENCE_MS }, async () => {
    problems = [];
    try {
      await body(drive());
      assert.deepEqual(
        problems.filter((text) => !isExpected(text)),
        [],
      );
    } catch (error) {
      await page.screenshot({ path: `${SCRATCH}/${name.replace(/\W+/g, "-")}.png` });
      signedInWith = null;
      throw error;
    } finally {
      await drive().visit("#/nowhere");
      await page.evaluate(() => sessionStorage.clear());
      await page.unrouteAll();
      await page.setViewportSize(VIEWPORT);
    }
  });
}

module.exports = { KEY, ORIGIN, SCRATCH, api, inBrowser, sh, start, stop, type, until, whileStopped };
