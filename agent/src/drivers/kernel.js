// A JavaScript kernel. agent/src/exec/kernels/driver.rs describes the channel, descriptor 3.
(() => {
  const { Session } = require("inspector");
  const { Socket } = require("net");
  const { inspect } = require("util");
  const { runInThisContext } = require("vm");

  const LONGEST = 1 << 20;
  const channel = new Socket({ fd: 3 });
  // The inspector evaluates as a console does: with top-level await, and `let` declared twice.
  const session = new Session();
  session.connect();
  const handover = Symbol.for("simmer.handover");
  let finishCell = null;

  const tell = (event) => channel.write(JSON.stringify(event) + "\n");
  const text = (value) => Buffer.from(String(value).slice(0, LONGEST)).toString();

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

  function run(expression) {
    const finish = (event) => {
      if (finishCell !== finish) return;
      finishCell = null;
      if (event) tell(event);
      session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
      // Behind whatever the cell has yet to write.
      process.stdout.write("", () => process.stderr.write("", () => channel.write("\n")));
    };
    finishCell = finish;
    const options = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    globalThis[handover] = () =>
      session.post("Runtime.evaluate", options, (failure, answer) => {
        if (failure) return setImmediate(finish, raised(new Error(failure.message)));
        const value = valueOf(answer.exceptionDetails?.exception ?? answer.result);
        if (answer.exceptionDetails) return finish(raised(value));
        const formats = { "text/plain": text(inspect(value)) };
        finish(value !== undefined && { shown: { main: true, formats } });
      });
    try {
      // Only inside this can an interrupt stop a loop that never yields.
      runInThisContext('globalThis[Symbol.for("simmer.handover")]()', { breakOnSigint: true });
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
