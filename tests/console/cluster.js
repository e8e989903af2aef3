// Three real gateways on PostgreSQL, with a folder as their bucket.
const assert = require("node:assert/strict");
const { execFileSync, spawn, spawnSync } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs");
const { KEY, until } = require("./harness");

const { SIMMER_TEST_BIN: SIMMER, SIMMER_TEST_DIR: SCRATCH } = process.env;
const FOLDER = `${SCRATCH}/cluster`;
const DATABASE = "postgres://simmer@127.0.0.1:5432/postgres";
const POSTGRES = fs.existsSync("/usr/lib/postgresql")
  ? fs
      .readdirSync("/usr/lib/postgresql")
      .map((version) => `/usr/lib/postgresql/${version}/bin`)
      .find((folder) => fs.existsSync(`${folder}/initdb`))
  : undefined;

const settings = (name, folder, address) => `
listen = "${address}:8787"
data_dir = "${folder}"
backend = "namespace"
idle_pause = "off"
database = "${DATABASE}"
storage = "file://${FOLDER}/bucket"
cluster = { name = ${JSON.stringify(name)}, listen = "${address}:8786", lease = "8s" }
uploads = { every = "1s", evict_after = "1s" }
templates.host = { min = 1, max = 1, interpreters = [] }
`;

async function end(child, signal) {
  if (child.kill(signal)) await once(child, "exit");
}

class Cluster {
  hosts = [];
  #database;

  async start(names) {
    fs.mkdirSync(`${FOLDER}/bucket`, { recursive: true });
    await this.#startDatabase();
    for (const name of names) await this.#startHost(name);
  }

  async #startDatabase() {
    const cwd = `${FOLDER}/database`;
    // It refuses to run as root.
    const nobody = { cwd, uid: 65534, gid: 65534, env: {} };
    fs.mkdirSync(cwd);
    fs.chownSync(cwd, nobody.uid, nobody.gid);
    execFileSync(`${POSTGRES}/initdb`, ["-D.", "-Usimmer", "-Atrust", "-EUTF8", "--no-sync"], nobody);
    const stdio = ["ignore", "ignore", fs.openSync(`${FOLDER}/database.log`, "a")];
    this.#database = spawn(`${POSTGRES}/postgres`, ["-D.", "-F", "-h127.0.0.1", "-k", ""], {
      ...nobody,
      stdio,
    });
    await until(() => spawnSync(`${POSTGRES}/pg_isready`, ["-d", DATABASE]).status === 0);
  }

  /** Each has an address of its own, since the page may call only the one port. */
  async #startHost(name) {
    const [folder, address] = [`${FOLDER}/${this.hosts.length}`, `127.0.1.${this.hosts.length + 1}`];
    fs.writeFileSync(`${folder}.toml`, settings(name, folder, address));
    const env = { PATH: process.env.PATH, SIMMER_CONFIG: `${folder}.toml`, SIMMER_API_KEY: KEY };
    const stdio = ["ignore", "ignore", fs.openSync(`${folder}.log`, "a")];
    const gateway = spawn(SIMMER, ["serve"], { env, stdio });
    const origin = `http://${address}:8787`;
    this.hosts.push({
      name,
      origin,
      end: (signal) => end(gateway, signal),
      simmer: (...args) => execFileSync(SIMMER, args, { env, encoding: "utf8", stdio: "pipe" }),
    });
    await until(async () => {
      assert.equal(gateway.exitCode, null, `${name} has ended`);
      return (await fetch(`${origin}/ready`).catch(() => ({}))).ok;
    });
  }

  async stop() {
    try {
      await Promise.all(this.hosts.map((host) => host.end("SIGTERM")));
      for (const host of this.hosts) host.simmer("purge", "--yes");
    } finally {
      if (this.#database) await end(this.#database, "SIGQUIT");
    }
  }
}

module.exports = { Cluster, HAS_POSTGRES: POSTGRES !== undefined };
