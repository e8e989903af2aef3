const assert = require("node:assert/strict");
const http = require("node:http");
const { test } = require("node:test");
const { KEY, ORIGIN, api, inBrowser, sh, until } = require("./harness");

/** Unlike `fetch`, this sends exactly the headers that it is given. */
function raw(line, headers) {
  const [method, path] = line.split(" ");
  return new Promise((resolve, reject) => {
    const request = http.request(ORIGIN + path, { method, headers, agent: false }, async (reply) => {
      resolve({ status: reply.statusCode, headers: reply.headers, body: (await reply.toArray()).join("") });
    });
    request.on("upgrade", (reply, socket) => socket.destroy() && resolve({ status: reply.statusCode }));
    request.on("error", reject).end();
  });
}

const status = async (line, headers) => (await raw(line, headers)).status;

/** The headers that the console's own calls have. */
async function session(key = KEY) {
  const { headers, body } = await raw("POST /console/session", { "x-api-key": key, origin: ORIGIN });
  return {
    cookie: headers["set-cookie"][0].split(";")[0],
    "x-simmer-console": JSON.parse(body).proof,
    origin: ORIGIN,
  };
}

const without = (headers, name) =>
  Object.fromEntries(Object.entries(headers).filter(([other]) => other !== name));

const FOREIGN = [
  "null",
  "http://127.0.0.1:3000",
  "http://127.0.0.1:8787.example",
  "http://3000-a.simmer.localhost:8787",
];

inBrowser(
  "a key is exchanged for a cookie that scripts cannot read, until sign-out",
  async ({ page, click, see }) => {
    await page.context().clearCookies();
    await page.goto(`${ORIGIN}/#/secrets`);
    await page.getByLabel("API key").fill("wrong");
    await click("Sign in");
    await see("The API key is wrong or revoked");
    await page.getByLabel("API key").fill(KEY);
    await click("Sign in");
    await see("A sandbox gets a stand-in");
    await page.reload();
    await page.getByRole("heading", { name: "Secrets", exact: true }).waitFor();

    const [cookie] = await page.context().cookies();
    assert.deepEqual([cookie.httpOnly, cookie.sameSite, cookie.expires > 0], [true, "Strict", true]);
    const kept = await page.evaluate(() => ({ ...localStorage, ...sessionStorage, cookie: document.cookie }));
    assert.equal(kept.cookie, "");
    assert(!JSON.stringify([kept, cookie]).includes(KEY));
    const copied = { cookie: `${cookie.name}=${cookie.value}`, "x-simmer-console": kept.proof };
    assert.equal(await status("GET /sandboxes", copied), 200);

    await click("Sign out");
    await see("Sign in to Simmer");
    assert.deepEqual(await page.context().cookies(), []);
    assert.equal(await status("GET /sandboxes", copied), 401);
  },
  { refusals: [401] },
);

test("a cookie counts only with its proof, and from the console's origin", async () => {
  const [own, other] = [await session(), await session()];
  const sandbox = await api("POST /sandboxes");
  const pause = `POST /sandboxes/${sandbox.id}/pause`;
  for (const line of [pause, "GET /sandboxes", `GET /sandboxes/${sandbox.id}/files?path=/etc/passwd`]) {
    assert.equal(await status(line, without(own, "x-simmer-console")), 401);
    assert.equal(await status(line, without(own, "cookie")), 401);
    assert.equal(await status(line, { ...own, cookie: other.cookie }), 401);
    assert.equal(await status(line, { ...own, "sec-fetch-site": "same-site" }), 403);
    assert.equal(await status(line, { ...own, "x-forwarded-proto": "https" }), 403);
    for (const origin of FOREIGN) assert.equal(await status(line, { ...own, origin }), 403, origin);
  }
  assert.equal(await status(pause, without(own, "origin")), 403);
  assert.equal(await status("POST /console/session", own), 400);
  assert.equal(await status("POST /console/session", { "x-api-key": KEY, origin: FOREIGN[1] }), 403);
  const preflight = await raw("OPTIONS /sandboxes", {
    origin: FOREIGN[3],
    "access-control-request-method": "POST",
  });
  assert.equal(preflight.headers["access-control-allow-origin"], undefined);

  const connect = `GET /sandboxes/${sandbox.id}/exec/connect`;
  const upgrade = {
    ...without(own, "x-simmer-console"),
    connection: "upgrade",
    upgrade: "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": btoa("sixteen letters."),
    "sec-websocket-protocol": `superserve.exec.v1, console.${own["x-simmer-console"]}`,
  };
  assert.equal(await status(connect, upgrade), 101);
  assert.equal(await status(connect, without(upgrade, "sec-websocket-protocol")), 401);
  assert.equal(await status(connect, without(upgrade, "origin")), 403);
  for (const origin of FOREIGN) assert.equal(await status(connect, { ...upgrade, origin }), 403, origin);

  assert.equal(await status(pause, { ...own, cookie: `planted=é; ${other.cookie}; ${own.cookie}` }), 204);
  const overTls = await raw("POST /console/session", {
    "x-api-key": KEY,
    origin: ORIGIN.replace("http", "https"),
  });
  assert.match(overTls.headers["set-cookie"][0], /; Secure/);
});

test("the page forbids inline code, other origins and frames, and is cached by its tag", async () => {
  const { headers } = await raw("GET /");
  for (const rule of ["default-src 'none'", "script-src 'self';", "frame-ancestors 'none'"]) {
    assert(headers["content-security-policy"].includes(rule), rule);
  }
  assert.doesNotMatch(headers["content-security-policy"], /unsafe|\*|data:|blob:/);
  assert.equal(await status("GET /", { "if-none-match": headers.etag }), 304);
  assert.equal(await status("GET /console/assets/..%2Fpackage.json"), 404);
  assert.match((await raw("GET /console/assets/licenses.txt")).body, /@xterm\/xterm/);
});

inBrowser(
  "an ordinary key sees only its team, and its revocation signs it out",
  async ({ page, click, follow, see, signIn }) => {
    const team = await api("POST /teams", { name: "research" });
    const { id, key } = await api("POST /keys", { name: "notebook", team_id: team.id });
    await api("POST /sandboxes", { name: "of-another-team" });
    assert.equal(await status("GET /console/overview", await session(key)), 403);

    await signIn(key);
    await see("No sandboxes yet");
    assert.equal(await page.getByRole("link", { name: /Keys|Hosts/ }).count(), 0);
    await click("Open a terminal", page.locator("main"));
    await page.locator(".xterm").waitFor();
    await follow("Templates");
    await see("busybox");
    await follow("Sandboxes");
    await see("shell-");
    assert.equal(await page.locator("tbody tr").count(), 1);

    await api(`DELETE /keys/${id}`);
    await follow("Secrets");
    await see("Sign in to Simmer");
  },
  { refusals: [401] },
);

inBrowser(
  "a preview on a sibling domain cannot act as the user",
  async ({ page, click, see, signIn, submit, visit }) => {
    const [sandbox, origin] = [await api("POST /sandboxes"), "http://console.simmer.localhost:8787"];
    await sh(sandbox, "echo '<h1>A preview</h1>' >index.html; python3 -m http.server 3000 >/dev/null 2>&1 &");
    await until(() => sh(sandbox, "bash -c '</dev/tcp/127.0.0.1/3000' && echo listening"));
    await signIn(KEY, origin);
    await visit(`#/sandboxes/${sandbox.id}/previews`);
    await click("Publish a port");
    await submit("Publish");
    const [preview] = await Promise.all([page.context().waitForEvent("page"), click("Open")]);
    await see("A preview", preview);
    assert.equal(new URL(preview.url()).host, `3000-${sandbox.id}.simmer.localhost:8787`);

    const url = `${origin}/sandboxes/${sandbox.id}`;
    const outcome = await preview.evaluate(async (url) => {
      document.cookie = "simmer_session_8787=planted; Domain=simmer.localhost";
      await fetch(`${url}/pause`, { method: "POST", mode: "no-cors", credentials: "include" }).catch(
        () => {},
      );
      const socket = new WebSocket(`${url.replace("http", "ws")}/exec/connect`, "superserve.exec.v1");
      const event = await new Promise((resolve) => (socket.onopen = socket.onerror = resolve));
      return { socket: event.type, opener };
    }, url);
    assert.deepEqual(outcome, { socket: "error", opener: null });
    assert.equal((await api(`GET /sandboxes/${sandbox.id}`)).status, "active");
    // The two are one site: the planted cookie reaches the console, which must go on working.
    assert((await page.context().cookies(origin)).some(({ value }) => value === "planted"));
    await preview.close();

    await click("Unpublish");
    await see("No port is published");
  },
);
