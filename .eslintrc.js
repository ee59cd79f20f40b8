// The rules for the chat page and the inspector's page. `make lint` applies them.

const fs = require("fs");
const path = require("path");

// The inspector's scripts are joined into one, so each sees what the others declare.
const INSPECTOR = "cli/commands/inspect/page";
const inspectorNames = {};
for (const file of fs.readdirSync(path.join(__dirname, INSPECTOR))) {
  if (!file.endsWith(".js")) continue;
  const source = fs.readFileSync(path.join(__dirname, INSPECTOR, file), "utf8");
  for (const [, name] of source.matchAll(/^(?:(?:async )?function\*?|class|const|let) (\w+)/gm))
    inspectorNames[name] = "readonly";
}

module.exports = {
  root: true,
  extends: "eslint:recommended",
  parserOptions: { ecmaVersion: 2021, sourceType: "module" },
  env: { browser: true, es2020: true },
  globals: { TextDecoderStream: "readonly" }, // It is newer than this ESLint's list.
  rules: {
    eqeqeq: ["error", "always", { null: "ignore" }],
    "no-eval": "error",
    "no-implied-eval": "error",
    "no-new-func": "error",
    "no-var": "error",
    "prefer-const": "error",
    "no-restricted-properties": [
      "error",
      ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
        property,
        message: "Text must never become markup.",
      })),
    ],
  },
  overrides: [
    { files: ".eslintrc.js", env: { node: true } },
    {
      files: `${INSPECTOR}/*.js`,
      parserOptions: { sourceType: "script" },
      globals: inspectorNames,
      rules: {
        "no-redeclare": ["error", { builtinGlobals: false }],
        "no-unused-vars": ["error", { vars: "local" }],
      },
    },
  ],
};
