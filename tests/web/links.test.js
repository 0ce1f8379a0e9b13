// Every relative link in the project's Markdown leads to a file, and to a heading if it names one.

import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join, relative, resolve } from "node:path";
import { test } from "node:test";

const ROOT = resolve(import.meta.dirname, "../..");
const GENERATED_FOLDERS = new Set(["node_modules", "target"]);

/** @param {string} folder @returns {string[]} */
function pagesIn(folder) {
  return readdirSync(folder, { withFileTypes: true }).flatMap((entry) => {
    const path = join(folder, entry.name);
    if (entry.name.startsWith(".") || GENERATED_FOLDERS.has(entry.name)) return [];
    if (entry.isDirectory()) return pagesIn(path);
    return entry.name.endsWith(".md") ? [path] : [];
  });
}

/** A page's text without its code blocks. @param {string} page @returns {string} */
function proseOf(page) {
  return readFileSync(page, "utf8").replace(/^ *```[^]*?^ *```/gm, "");
}

/** The anchors that GitHub gives a page's headings. @param {string} page @returns {Set<string>} */
function anchorsOf(page) {
  const anchors = new Set();
  for (const [, heading] of proseOf(page).matchAll(/^#+ (.*)$/gm)) {
    const name = heading
      .toLowerCase()
      .replace(/[^\p{L}\p{N}_ -]/gu, "")
      .replaceAll(" ", "-");
    let anchor = name;
    for (let repeat = 1; anchors.has(anchor); repeat++) anchor = `${name}-${repeat}`;
    anchors.add(anchor);
  }
  return anchors;
}

/** @param {string} page @returns {string[]} */
function relativeLinksOf(page) {
  const withoutCode = proseOf(page).replace(/`[^`\n]*`/g, "");
  const links = [...withoutCode.matchAll(/\]\(([^)\s]+)\)/g)].map(([, link]) => link);
  return links.filter((link) => !/^[a-z]+:/.test(link));
}

/** @param {string} page @param {string} link @returns {boolean} */
function leadsSomewhere(page, link) {
  const [path, anchor] = link.split("#");
  const target = path === "" ? page : resolve(dirname(page), path);
  if (!existsSync(target)) return false;
  return anchor === undefined || anchorsOf(target).has(anchor);
}

test("every relative link leads to a file and a heading that exist", () => {
  const pages = pagesIn(ROOT);
  assert.ok(pages.includes(join(ROOT, "README.md")));
  const broken = pages.flatMap((page) =>
    relativeLinksOf(page)
      .filter((link) => !leadsSomewhere(page, link))
      .map((link) => `${relative(ROOT, page)}: ${link}`),
  );
  assert.deepEqual(broken, []);
});

test("every page of the manual is listed in the index of its part", () => {
  for (const part of ["start", "guides", "operations", "reference", "internals"]) {
    const folder = join(ROOT, "docs", part);
    const listed = ["README.md", ...relativeLinksOf(join(folder, "README.md"))];
    const unlisted = pagesIn(folder).filter((page) => !listed.includes(relative(folder, page)));
    assert.deepEqual(unlisted, []);
  }
});
