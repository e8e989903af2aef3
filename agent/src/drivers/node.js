// Runs a file as `node FILE` would. agent/src/exec/launch.rs describes the arguments.
const fs = require("fs");


// A pipe's stream takes longer to load than most programs run, so the console does without until
// something asks for it. Both block, or `process.exit` would cut the output short.
function defer(name, descriptor) {
  const property = Object.getOwnPropertyDescriptor(process, name);
  const standIn = new (require("events"))();
  standIn.write = (text, done) => {
    let rest = Buffer.from(text);
    try {
      while (rest.length) rest = rest.subarray(fs.writeSync(descriptor, rest));
    } catch {
      process[name].write(rest, done);
    }
  };
  console[`_${name}`] = standIn;
  const get = () => {
    Object.defineProperty(process, name, property);
    process[name]._handle?.setBlocking?.(true);
    return (console[`_${name}`] = process[name]);
  };
  Object.defineProperty(process, name, { ...property, get });
}

function receive() {
  let request = Buffer.alloc(0);
  while (request.subarray(-2).toString() !== "\0\0") {
    const chunk = Buffer.allocUnsafe(65536);
    request = Buffer.concat([request, chunk.subarray(0, fs.readSync(3, chunk) || process.exit(0))]);
  }
  return request.toString().slice(0, -2);
}

function awaitRequest(mayRehearse) {
  if (mayRehearse) {
    for (const name of ["stdout", "stderr"]) process[name].write("");
    require("util").format("%s", 1, {});
  }
  fs.writeSync(3, "R");
  const [path, flags, folder, ...variables] = receive().split("\0");
  process.chdir(folder);
  for (const variable of variables) {
    const equals = variable.indexOf("=");
    if (equals) process.env[variable.slice(0, equals)] = variable.slice(equals + 1);
    else process.argv.push(variable.slice(1));
  }
  if (flags.includes("i")) {
    fs.closeSync(0);
    fs.openSync("/proc/self/fd/4", "r");
  }
  [3, 4].forEach((descriptor) => fs.closeSync(descriptor));
  return [path];
}

// A program that is sound as CommonJS is that, as it is for Node itself. If it is sound as neither,
// the error of the kind that it looks like is shown.
function choose(script) {
  const module = script.replace(/cjs$/, "mjs");
  if (!fs.existsSync(module)) return script;
  const code = fs.readFileSync(script, "utf8");
  const names = ["exports", "require", "module", "__filename", "__dirname"];
  try {
    require("vm").compileFunction(code.replace(/^#!/, "//"), names);
    return script;
  } catch (error) {
    const looksLikeModule = /import|'export'|await|already been declared/.test(error.message);
    return looksLikeModule || (/\bawait\b/.test(code) && !/\brequire\(/.test(code)) ? module : script;
  }
}

if (process.env.NODE_OPTIONS === "--snapshot-blob=/proc/self/fd/5") {
  delete process.env.NODE_OPTIONS;
  fs.closeSync(5);
}
const [mode, ...given] = process.argv.splice(2, process.argv[2] === "run" ? 3 : Infinity);
if (!given[1]?.includes("t")) {
  defer("stdout", 1);
  defer("stderr", 2);
}
const [path] = mode === "run" ? given : awaitRequest(mode === "rehearse");
delete require.cache[__filename];
process.argv[1] = choose(path);
module.constructor.runMain();
