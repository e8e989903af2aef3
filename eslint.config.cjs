// CommonJS, because only `require` looks in NODE_PATH, where `make lint` puts these packages.
const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  // The console has rules of its own, for TypeScript.
  { ignores: ["target/", "console/"] },
  js.configs.recommended,
  { languageOptions: { sourceType: "commonjs", globals: globals.node } },
  { files: ["tests/console/**"], languageOptions: { globals: globals.browser } },
];
