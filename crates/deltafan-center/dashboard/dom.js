/**
 * Building and updating the page. Strings only ever become text nodes and attribute values, so
 * nothing that a user wrote can become markup.
 */

/** @typedef {Node | string | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => void)>} Attributes */

/** Unicode has a visible symbol for each ASCII control character, starting at this code. */
const CONTROL_PICTURES = 0x2400;
const HANDLERS = ["onclick", "oninput", "onsubmit"];
/**
 * Matches the characters that are invisible or reorder their neighbours, except tab and newline. It
 * also matches the stand-ins that `text/bytes.js` uses for bytes that are not UTF-8.
 */
const UNPRINTABLE = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\ufeff\udc80-\udcff]/gu;

/** An HTML element. @param {string} tag @param {Attributes} [attributes] @param {Child[]} children */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** An SVG element. @param {string} tag @param {Attributes} [attributes] @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? printable(child) : child);
  }
  return element;
}

/** @param {string} text */
function printable(text) {
  return text.replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0);
    const isStrayByte = code >> 8 === 0xdc;
    if (isStrayByte) return `\\x${(code & 0xff).toString(16)}`;
    const isAsciiControl = code < 0x20;
    if (isAsciiControl) return String.fromCharCode(CONTROL_PICTURES + code);
    return `\\u{${code.toString(16)}}`;
  });
}

/**
 * Makes `shown` look like `wanted`, touching only what differs, so that a refresh keeps the focus,
 * the selection and the scroll. An element with a `data-key` is only matched with one that has the
 * same key.
 * @param {Element} shown @param {Element} wanted
 */
export function patch(shown, wanted) {
  const hasNewValue = shown.getAttribute("value") !== wanted.getAttribute("value");
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(shown, name, Reflect.get(wanted, name));
  if (hasNewValue && shown instanceof HTMLInputElement && shown !== document.activeElement) {
    shown.value = shown.defaultValue;
  }
  patchChildren(shown, [...wanted.childNodes]);
}

/** @param {Element} parent @param {Node[]} children */
export function patchChildren(parent, children) {
  const unused = new Set(parent.childNodes);
  const nodes = [];
  for (const child of children) nodes.push(reuse(unused, child) ?? child);
  for (const old of unused) old.remove();
  for (const [index, node] of nodes.entries()) {
    const there = parent.childNodes[index] ?? null;
    if (there !== node) parent.insertBefore(node, there);
  }
}

/**
 * Takes the first node that matches `wanted` out of `unused`, and patches it. Returns null if none matches.
 * @param {Set<ChildNode>} unused @param {Node} wanted
 */
function reuse(unused, wanted) {
  for (const old of unused) {
    if (old.nodeName !== wanted.nodeName || keyOf(old) !== keyOf(wanted)) continue;
    unused.delete(old);
    if (old instanceof Element && wanted instanceof Element) patch(old, wanted);
    else if (old.nodeValue !== wanted.nodeValue) old.nodeValue = wanted.nodeValue;
    return old;
  }
  return null;
}

/** @param {Node} node */
function keyOf(node) {
  return node instanceof Element ? node.getAttribute("data-key") : null;
}

/** An element of index.html. @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`index.html has no #${id}`);
  return element;
}
