// A JavaScript kernel. agent/src/exec/kernels/driver.rs describes the channel, descriptor 3.
(() => {
  const { Session } = require("inspector");
  const { Socket } = require("net");
  const { inspect } = require("util");
  const { Script, runInThisContext } = require("vm");
  const { AsyncLocalStorage, executionAsyncResource } = require("async_hooks");

  const LONGEST = 1 << 20;
  const channel = new Socket({ fd: 3 });
  // The inspector evaluates as a console does: with top-level await, and `let` declared twice.
  const session = new Session();
  session.connect();
  const handover = Symbol.for("simmer.handover");
  let finishCell = null;

  const tell = (event) => channel.write(JSON.stringify(event) + "\n");
  const text = (value) => Buffer.from(String(value).slice(0, LONGEST)).toString();

  // What a finished cell's timers and promises print is not the running one's. A socket's or a
  // child's events are left alone, since a later cell may have asked for them.
  const cells = new AsyncLocalStorage();
  for (const stream of [process.stdout, process.stderr]) {
    const write = stream.write;
    stream.write = (data, ...rest) => {
      const cause = executionAsyncResource();
      const isLate = cause instanceof Promise || cause._onTimeout || cause._onImmediate;
      return write.call(stream, isLate && cells.getStore() !== finishCell ? "" : data, ...rest);
    };
  }

  const importer = "globalThis[Symbol.for('simmer.import')]";
  globalThis[Symbol.for("simmer.import")] = (name) => import(name);
  const IMPORT = /\bimport\b\s*(?:(?!import\b)([\w$*{](?:(?!\bimport\b)[^;'"`()])*?)\s*from\s*)?(['"][^'"\n]*['"])|(?<![.\w$])import(?=\s*\()|\bexport\s+(?:default\s+|(?=const|let|var|class|function|async))/g;

  function complaint(code) {
    try {
      new Script(`async () => {${code}\n}`);
    } catch (error) {
      return error.message;
    }
  }

  function declaration(names, module) {
    const [, first, all, listed] = /^([\w$]+)?\s*,?\s*(?:\*\s*as\s+([\w$]+)|\{([^}]*)\})?/.exec(names);
    const loaded = `await ${importer}(${module})`;
    const parts = [first && `default: ${first}`, listed?.replace(/\s+as\s+/g, ": ")];
    return `const {${parts.filter(Boolean)}} = ${loaded};${all ? `const ${all} = ${loaded};` : ""}`;
  }

  // A console takes no module syntax, so that is rewritten. The parser says which of it is code,
  // since a stray `@` goes unnoticed only in a string or a comment.
  function asScript(code) {
    const matches = [...code.matchAll(IMPORT)].slice(0, 256);
    const build = (change) => {
      let [text, from] = ["", 0];
      for (const match of matches) {
        text += code.slice(from, match.index) + change(match);
        from = match.index + match[0].length;
      }
      return text + code.slice(from);
    };
    // This is sound wherever the match was, and leaves its quotes and line breaks in place.
    const blank = ([found, , module]) =>
      found === "import" ? "f" : (module ?? "") + found.replace(/[^\n]/g, "");
    const isCode = (one) => complaint(build((it) => (it === one ? "@" : "") + blank(it)));
    return build((match) => {
      const [found, names, module] = match;
      if (!isCode(match)) return found;
      const lines = found.replace(/[^\n]/g, "");
      if (module) return declaration(names ?? "", module).replace(/\n/g, " ") + lines;
      return found === "import" ? importer : lines;
    });
  }

  function raised(error) {
    const { name, message, stack } =
      error instanceof Error ? error : { name: "Error", message: inspect(error) };
    const traceback = text(stack ?? message).split(/\n +at .*node:inspector/)[0];
    return { raised: { name: text(name), value: text(message), traceback } };
  }

  function valueOf({ objectId, value, unserializableValue }) {
    if (!objectId) return unserializableValue ? runInThisContext(unserializableValue) : value;
    globalThis[handover] = (found) => (value = found);
    session.post("Runtime.callFunctionOn", {
      objectId,
      functionDeclaration:
        'function () { "use strict"; globalThis[Symbol.for("simmer.handover")](this) }',
    });
    return value;
  }

  function run(code) {
    const finish = (event) => {
      if (finishCell !== finish) return;
      finishCell = null;
      if (event) tell(event);
      session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
      // Behind whatever the cell has yet to write.
      process.stdout.write("", () => process.stderr.write("", () => channel.write("\n")));
    };
    finishCell = finish;
    const options = { expression: asScript(code), replMode: true, awaitPromise: true, objectGroup: "cell" };
    globalThis[handover] = () =>
      session.post("Runtime.evaluate", options, (failure, answer) => {
        if (failure) return setImmediate(finish, raised(new Error(failure.message)));
        const value = valueOf(answer.exceptionDetails?.exception ?? answer.result);
        if (answer.exceptionDetails) return finish(raised(value));
        const show = (value) => {
          const formats = { "text/plain": text(inspect(value)) };
          finish(value !== undefined && { shown: { main: true, formats } });
        };
        if (value instanceof Promise) value.then(show, (error) => finish(raised(error)));
        else show(value);
      });
    try {
      // Only inside this can an interrupt stop a loop that never yields.
      const start = 'globalThis[Symbol.for("simmer.handover")]()';
      cells.run(finish, () => runInThisContext(start, { breakOnSigint: true }));
    } catch {
      interrupt();
    }
  }

  function interrupt() {
    finishCell?.({
      raised: { name: "Interrupt", value: "the cell was interrupted", traceback: "" },
    });
  }

  process.on("SIGINT", interrupt);
  process.on("uncaughtException", (error) => console.error(error));

  let unread = "";
  let codeIsNext = false;
  channel.setEncoding("utf8").on("data", (chunk) => {
    const fields = (unread + chunk).split("\0");
    unread = fields.pop();
    for (const field of fields) {
      const at = field.indexOf("=");
      if (codeIsNext) run(field);
      else if (at > 0) process.env[field.slice(0, at)] = field.slice(at + 1);
      else if (field) delete process.env[field];
      codeIsNext = !codeIsNext && !field;
    }
  });
  channel.write("R");
})();
