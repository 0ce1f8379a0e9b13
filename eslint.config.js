import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  globalIgnores(["target", "**/.venv", "clients/typescript/dist", "tests/e2e"]),
  js.configs.recommended,
  {
    files: ["clients/typescript/src/**/*.ts", "crates/deltafan-center/dashboard/**/*.{js,ts}"],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true }, globals: globals.browser },
    rules: {
      "@typescript-eslint/restrict-template-expressions": ["error", { allowNumber: true }],
      "@typescript-eslint/no-confusing-void-expression": ["error", { ignoreArrowShorthand: true }],
    },
  },
  {
    // Tests run in Node, and hand functions to the browser.
    files: ["clients/typescript/test/**", "tests/web/**"],
    languageOptions: { globals: { ...globals.node, ...globals.browser } },
  },
);
