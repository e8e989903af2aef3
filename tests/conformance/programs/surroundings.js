// Prints what a program can tell about how it was started.

// A shell adds these to the environment of the program that this one is compared with.
const fromShell = ["PWD", "OLDPWD", "SHLVL", "_"];
const env = Object.entries(process.env).filter(([name]) => !fromShell.includes(name));
console.log(JSON.stringify(env.sort()));
console.log(process.cwd(), process.argv, __filename, module.paths, typeof require);
console.log(require("fs").readFileSync(0, "utf8"));

process.on("exit", (code) => console.log("exit handler", code));
setTimeout(() => console.log("timer"), 100);
Promise.resolve().then(() => console.log("promise"));
process.exitCode = 3;
