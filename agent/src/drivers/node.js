// Waits for code on descriptor 3, then runs it as `node -e` would.
(() => {
  const fs = require("fs");
  const path = require("path");
  const vm = require("vm");

  const receive = (length) => {
    const data = Buffer.alloc(length);
    for (let filled = 0; filled < length; ) {
      filled += fs.readSync(3, data, filled, length - filled, null) || process.exit(0);
    }
    return data.toString();
  };

  // The streams and the formatter load on first use, which takes longer than most programs.
  for (const stream of [process.stdout, process.stderr]) {
    stream.write("");
    // Opening the stream made the pipe non-blocking, which would cut `fs.writeSync` short.
    stream._handle?.setBlocking(true);
  }
  require("util").format("%s", 1, {});
  fs.writeSync(3, "R");

  const [folder, ...variables] = receive(Number(receive(8))).split("\0");
  const code = variables.pop();
  fs.closeSync(3);
  process.chdir(folder);
  for (const variable of variables.filter(Boolean)) {
    const equals = variable.indexOf("=");
    process.env[variable.slice(0, equals)] = variable.slice(equals + 1);
  }
  module.filename = path.join(process.cwd(), "[eval]");
  module.paths = module.constructor._nodeModulePaths(process.cwd());
  // `child_process.fork` compares these two, to keep the code from its children.
  process.execArgv = ["-e", code];
  Object.defineProperty(process, "_eval", { value: code });

  // Only Node itself can give code a module loader, or tell a module from a broken script.
  const fitsArgument = Buffer.byteLength(code) < 131000;
  let script;
  try {
    if (!fitsArgument || !/\bimport\s*\(/.test(code)) {
      script = new vm.Script(code, { filename: "[eval]" });
    }
  } catch (error) {
    if (!fitsArgument) throw error;
  }
  if (script) {
    script.runInThisContext();
    return;
  }
  const { status, signal } = require("child_process").spawnSync(
    process.execPath,
    ["-e", code.replace(/^-/, " -")],
    { stdio: "inherit" },
  );
  if (signal) process.kill(process.pid, signal);
  process.exit(status ?? 1);
})();
